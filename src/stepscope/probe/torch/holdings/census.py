"""One census: how much memory there is of each kind on each device, and which holders have the most."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch.utils.data import Dataset

from stepscope.probe.torch.holdings import objects
from stepscope.probe.torch.holdings.blocks import HOST
from stepscope.probe.torch.holdings.graphs import Graphs
from stepscope.probe.torch.holdings.holders import Holder, Place, Search
from stepscope.probe.torch.holdings.source import site_of
from stepscope.probe.torch.models import Models

MOST_HOLDERS = 12
NODE_BYTES = 400  # About what a node takes with its edges, without the tensors that it saves.

_LEAST_BYTES = 50_000
_NODES_PER_SECOND = 20_000

Sizes = collections.Counter[str]
Span = Callable[[float, float], dict[str, int]]  # What of the run lies between two autograd nodes.


class Census:
    def __init__(self, models: Models, frames: Iterable[FrameType], span: Span, seconds: float) -> None:
        with torch._C.DisableTorchFunction():  # A subclass of Tensor would be asked for each property.
            self._count(models, frames, span, seconds)

    def _count(self, models: Models, frames: Iterable[FrameType], span: Span, seconds: float) -> None:
        search = Search(lambda module: models.layers.get(module) is not None, seconds)
        modules = objects.users_modules()
        search.add_variables(frames, modules)
        for model in models.alive():
            search.add(Place(model.name, model.name, None), model.root())
        search.run()
        taken: set[int] = set()
        kinds = {kind: tally.claim(taken) for kind, tally in search.kinds.items()}
        kinds |= {kind: collections.Counter() for kind in ("graphs", "tensors", "objects")}
        # A list goes before the variable that has its latest item.
        holders = sorted(search.holders, key=lambda holder: -holder.objects)
        sizes: dict[Holder, Sizes] = {}
        for holder in holders:
            tensors, others = holder.tensors.claim(taken), holder.others.claim(taken)
            kinds["tensors"] += tensors
            kinds["objects"] += others
            sizes[holder] = tensors + others
        self.heaviest: dict[str, Any] = {}
        graphs: dict[Holder, dict[str, Any]] = {}
        visited: set[Any] = set()
        for holder in holders:
            if holder.roots and search.in_time():
                found = Graphs(holder.roots, visited, round(seconds * _NODES_PER_SECOND))
                saved = found.saved.claim(taken)
                whole = saved + collections.Counter({HOST: round(found.nodes * NODE_BYTES)})
                kinds["graphs"] += whole
                sizes[holder] += whole
                graphs[holder] = {
                    "graphs": found.count,
                    "saved": sum(saved.values()),
                    **span(found.oldest, found.newest),
                }
                self.heaviest.setdefault(holder.place.name, found.heaviest)
        largest = sorted(holders, key=lambda holder: -sum(sizes[holder].values()))[:MOST_HOLDERS]
        files = [file for file, _ in modules]
        self.holders = [
            _describe(holder, sizes[holder], graphs.get(holder, {}), files)
            for holder in largest
            if sum(sizes[holder].values()) >= _LEAST_BYTES
        ]
        self.devices = {
            device: {**usage(device), "kinds": {kind: own[device] for kind, own in kinds.items() if own[device]}}
            for device in dict.fromkeys([HOST, *(device for own in kinds.values() for device in own)])
        }
        self.complete = search.complete


def _describe(holder: Holder, sizes: Sizes, graphs: dict[str, Any], files: list[str]) -> dict[str, Any]:
    base = objects.container_type(holder.value)
    site = site_of(holder.place, files, has_graphs=bool(graphs)) if graphs or base not in (None, tuple) else None
    facts = {
        "where": site and site.where,
        "items": base and base.__len__(holder.value),
        "capacity": objects.capacity(holder.value),
        "in_dataset": holder.place.in_dataset,
        "only_grows": site and site.only_grows and base is list,
    }
    return {"name": holder.place.name, "bytes": dict(sizes), **{key: v for key, v in facts.items() if v}, **graphs}


def dataset_objects(dataset: Dataset[Any], seconds: float) -> tuple[str, int, int]:
    """Of the Python objects in a dataset: the name of their largest holder, their number and their bytes."""
    search = Search(lambda module: False, seconds)
    name = objects.type_name(type(dataset))
    search.add(Place(name, name, None), dataset)
    with torch._C.DisableTorchFunction():
        search.run()
    holders = sorted(search.holders, key=lambda holder: -holder.objects)
    return (
        holders[0].place.name if holders else name,
        round(sum(holder.objects for holder in holders)),
        round(sum(holder.touched_bytes for holder in holders)),
    )


def host_bytes() -> tuple[int, int] | None:
    """What this process has in memory, and how much of that is neither a mapped file nor shared memory."""
    if sys.platform != "linux":
        return None
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            resident, shared = map(int, file.read().split()[1:3])
    except OSError:  # Such as a script that has used up its file descriptors.
        return None
    page = os.sysconf("SC_PAGE_SIZE")
    return resident * page, (resident - shared) * page


def usage(device: str) -> dict[str, int]:
    """The allocator's own figures. A device that holds a tensor is initialised already, and none of these waits."""
    if device == HOST:
        return {"used": found[1]} if (found := host_bytes()) else {}
    module = getattr(torch, device.partition(":")[0], None)
    if device.startswith("mps"):
        return {"used": torch.mps.current_allocated_memory(), "total": torch.mps.recommended_max_memory()}
    if not hasattr(module, "memory_reserved") or module is None:
        return {}
    return {
        "used": module.memory_allocated(device),
        "reserved": module.memory_reserved(device),
        "peak": module.max_memory_allocated(device),
        "total": module.get_device_properties(device).total_memory,
    }
