"""What is known of the DataLoaders: which one fed a batch, and how it is set up."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from stepscope.probe import callsite
from stepscope.probe.faults import contained
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.models import ByIdentity

_FACTS = 16


class _Loader(NamedTuple):
    dataset: str
    site: str | None
    size: int | None
    workers: int
    persistent: bool
    batch_size: int | None


class Loaders:
    def __init__(self, context: Context) -> None:
        self.faults = context.faults
        self.latest: _Loader | None = None
        self.settled = 0  # The id of an iterator that has fed training, and of which nothing more is wanted.
        self._context = context
        self._fetched_from = 0
        self._by_iterator: ByIdentity[_Loader] = ByIdentity()
        self._reported: set[_Loader] = set()

    @contained("data loaders")
    def started(self, loader: DataLoader[Any], iterator: object) -> None:
        dataset: Any = loader.dataset
        # A sampler has just asked a map-style dataset for its length, so asking is safe.
        sized = not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__")
        known = _Loader(
            type(dataset).__name__,
            callsite.user_line(),
            len(dataset) if sized else None,
            loader.num_workers,
            loader.persistent_workers,
            loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        )
        self._by_iterator.set(iterator, known)
        self.settled = 0

    def fetched(self, iterator: object) -> None:
        self.latest, self._fetched_from = self._by_iterator.get(iterator), id(iterator)

    @contained("data loaders")
    def fed_training(self) -> None:
        loader, self.latest, self.settled = self.latest, None, self._fetched_from
        if loader is None or loader in self._reported or len(self._reported) >= _FACTS:
            return
        self._reported.add(loader)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        data = {
            "samples": loader.size,
            "num_workers": loader.workers,
            "persistent_workers": loader.persistent,
            "batch_size": loader.batch_size,
            "cores": cores,
        }
        context = self._context
        context.recorder.event(context.publisher.steps, "loader", loader.dataset, loader.site, data)
        context.recorder.saw("data wait")
