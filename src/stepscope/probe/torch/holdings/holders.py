"""Finds the variables and attributes that hold memory, each under its shortest name."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.data import Dataset

from stepscope.probe import callsite
from stepscope.probe.torch.holdings import objects
from stepscope.probe.torch.holdings.blocks import HOST, Block, Tally, array_block, is_wrapper, of_tensor, tensor_block
from stepscope.probe.torch.holdings.objects import ATOMS, is_a

PARAMETERS, GRADIENTS, OPTIMIZER_STATE, BUFFERS = "parameters", "gradients", "optimizer_state", "buffers"
MODEL_KINDS = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE, BUFFERS)

_LONGEST_PATH = 6  # Not counting the layers of a model.
_DEEPEST_ITEM = 5
_FEW_KEYS = 32
_FEW_OBJECTS = 8
_SAMPLE, _INNER_SAMPLE = 64, 12
_MOST_VISITS = 8_000  # In one holder.
_LARGE_ATOM = 100_000
_IGNORED = frozenset(map(id, (type(None), bool)))
_HOOK_TABLES = frozenset(map(id, (collections.OrderedDict, dict, set)))  # Each module has a dozen, mostly empty.
_INSTANCE_BYTES = 100
_TENSOR_BYTES = 400  # Without its values.
_PAGE_BYTES = 4096


class Place(NamedTuple):
    """Where a value was found."""

    name: str
    word: str  # The last variable or attribute in the name, as the source would spell it.
    file: str | None  # The user's file that is most likely to mention it.
    frame: FrameType | None = None  # If `word` is a variable of a function.
    depth: int = 0
    in_dataset: bool = False
    closure_line: int | None = None  # If `word` is a variable that the function at this line has enclosed.


class Holder:
    def __init__(self, place: Place, value: object) -> None:
        self.place = place
        self.value = value
        self.tensors, self.others = Tally(), Tally()
        self.roots: list[tuple[Any, float]] = []  # The autograd nodes of its tensors.
        self.objects = 0.0
        self.touched_bytes = 0.0  # What a forked process copies when it reads each of its objects.
        self.visits = 0

    def add_object(self, value: object, size: int, weight: float) -> None:
        self.others.add(Block(id(value), HOST, size, 0), weight)
        self.touched_bytes += min(size, _PAGE_BYTES) * weight


class Search:
    """Names come first, for all that can be reached by attributes. Only then are containers looked into."""

    def __init__(self, is_running: Callable[[Module], bool], seconds: float) -> None:
        self.complete = True
        self.holders: list[Holder] = []
        self.kinds = {kind: Tally() for kind in MODEL_KINDS}
        self._is_running = is_running
        self._deadline = time.thread_time() + seconds
        self._named: dict[int, object] = {}  # It keeps each value alive, so that no id is used twice.
        self._queue: collections.deque[tuple[Place, object]] = collections.deque()

    def add(self, place: Place, value: object) -> None:
        kind = id(type(value))
        if kind in _IGNORED or id(value) in self._named or (kind in ATOMS and sys.getsizeof(value) < _LARGE_ATOM):
            return
        self._named[id(value)] = value
        self._queue.append((place, value))

    def add_variables(self, frames: Iterable[FrameType], modules: list[tuple[str, dict[str, Any]]]) -> None:
        """`frames` come innermost first. The user's own names are preferred to a library's."""
        frames = list(frames)[::-1]
        own = [frame for frame in frames if callsite.is_users(frame.f_code.co_filename)]
        scopes = [(frame.f_code.co_filename, frame.f_globals) for frame in own] + modules
        for file, variables in scopes:
            for name, value in list(variables.items()):
                if type(name) is str and name[:2] != "__":
                    self.add(Place(name, name, file), value)
        for frame in (*own, *(frame for frame in frames if frame not in own)):
            if frame.f_code.co_flags & 1:
                for name, value in callsite.local_variables(frame).items():
                    self.add(Place(name, name, frame.f_code.co_filename if frame in own else None, frame), value)
            if own and frame is own[-1]:
                self._name_all()

    def in_time(self) -> bool:
        self.complete = self.complete and time.thread_time() < self._deadline
        return self.complete

    def run(self) -> None:
        self._name_all()
        for holder in self.holders:  # It grows, if a container has a model in it.
            if not self.in_time():
                break
            self._weigh(holder, holder.value, 1.0, 0)
            self._name_all()

    def _name_all(self) -> None:
        while self._queue and (len(self._queue) % 64 or self.in_time()):
            self._name(*self._queue.popleft())

    def _name(self, place: Place, value: Any) -> None:
        base = objects.container_type(value)
        if base is not None:
            if base.__len__(value) and not self._name_items(place, value, base):
                self.holders.append(Holder(place, value))
        elif is_a(value, Parameter):
            self._count_parameter(value)
        elif is_a(value, Tensor) or is_a(value, np.ndarray) or id(type(value)) in ATOMS:
            self.holders.append(Holder(place, value))
        elif place.depth < _LONGEST_PATH or is_a(value, Module) or type(value) is FunctionType:
            self._name_attributes(place, value)

    def _name_items(self, place: Place, container: Any, base: Any) -> bool:
        """The entries of a small record, and a few objects in a list, such as callbacks, get names of their own."""
        count, items = base.__len__(container), None
        if base is dict and count <= _FEW_KEYS:
            entries = list(dict.items(container))
            if all(type(key) is str and key.isidentifier() for key, _ in entries):
                items = [(f"[{key!r}]", item) for key, item in entries]
            elif all(type(item) is FunctionType or type(item) is MethodType for _, item in entries):  # Hooks.
                items = [(f"[{number}]", item) for number, (_, item) in enumerate(entries)]
        elif (base is list or base is tuple) and count <= _FEW_OBJECTS:
            values = list(base.__iter__(container))
            if not any(is_a(item, Module) or not _is_instance(item) for item in values):
                items = [(f"[{number}]", item) for number, item in enumerate(values)]
        if items is None or place.depth >= _LONGEST_PATH:
            return False
        for index, item in items:
            self.add(place._replace(name=place.name + index, depth=place.depth + 1), item)
        return True

    def _name_attributes(self, place: Place, value: Any) -> None:
        found = objects.attributes(value)
        if type(value) is FunctionType:
            code = value.__code__
            for name, item in found.items():
                self.add(Place(name, name, code.co_filename, None, place.depth, False, code.co_firstlineno), item)
            return
        file = objects.source_of(value if is_a(value, type) else type(value)) or place.file
        in_dataset = place.in_dataset or is_a(value, Dataset)
        if is_a(value, Module):
            for parameter in _values(found.pop("_parameters", None)):
                self._count_parameter(parameter)
            for buffer in _values(found.pop("_buffers", None)):
                self._count(BUFFERS, buffer)
            layers = found.pop("_modules", None)
            for name, layer in list(dict.items(layers)) if is_a(layers, dict) else ():
                self.add(place._replace(name=f"{place.name}.{name}", file=file), layer)
        elif is_a(value, Optimizer):
            for state in _values(found.pop("state", None)):
                self._count(OPTIMIZER_STATE, state)
            for group in _values(found.pop("param_groups", None)):
                for parameter in _values(dict.get(group, "params") if is_a(group, dict) else None):
                    self._count_parameter(parameter)
        for name, item in found.items():
            if item is not None and not (id(type(item)) in _HOOK_TABLES and not item):
                self.add(Place(f"{place.name}.{name}", name, file, None, place.depth + 1, in_dataset), item)

    def _count_parameter(self, parameter: object) -> None:
        if is_a(parameter, Tensor):
            self._named[id(parameter)] = parameter
            self._count(PARAMETERS, parameter)
            if of_tensor(parameter, "is_leaf"):  # Asking any other for its gradient prints a warning.
                self._count(GRADIENTS, of_tensor(parameter, "grad"))

    def _count(self, kind: str, value: object, depth: int = 0) -> None:
        if is_a(value, Tensor) and not is_wrapper(value):
            self.kinds[kind].add(tensor_block(value), 1.0)
        elif depth < 3 and value is not None:
            for inner in objects.attributes(value).values() if is_a(value, Tensor) else _values(value):
                self._count(kind, inner, depth + 1)

    def _weigh(self, holder: Holder, value: Any, weight: float, depth: int) -> None:
        kind = id(type(value))
        holder.visits += 1
        if kind in _IGNORED or depth > _DEEPEST_ITEM or holder.visits > _MOST_VISITS:
            return
        is_tensor = is_a(value, Tensor)
        if depth and id(value) in self._named and not is_tensor:
            return
        inner: Iterable[object] = ()
        if is_tensor:
            holder.tensors.add(tensor_block(value), weight)
            holder.touched_bytes += _TENSOR_BYTES * weight
            if (node := of_tensor(value, "grad_fn")) is not None:
                holder.roots.append((node, weight))
            inner = objects.attributes(value).values() if is_wrapper(value) else ()
        elif is_a(value, np.ndarray):
            holder.others.add(array_block(value), weight)
            holder.touched_bytes += _INSTANCE_BYTES * weight
        elif kind in ATOMS:
            if type(value) is int and -5 <= value <= 256:  # Python has one of each.
                return
            holder.add_object(value, sys.getsizeof(value), weight)
        elif (base := objects.container_type(value)) is not None:
            holder.add_object(value, base.__sizeof__(value), weight)
            inner, each = objects.sample(value, base, _SAMPLE if weight == 1 else _INNER_SAMPLE)
            holder.objects += weight
            for item in inner:
                self._weigh(holder, item, weight * each, depth + 1)
            return
        elif is_a(value, Optimizer) or is_a(value, Dataset) or (is_a(value, Module) and self._is_running(value)):
            self.add(holder.place._replace(name=f"{holder.place.name}[…]"), value)
        elif not is_a(value, type):
            holder.add_object(value, _INSTANCE_BYTES, weight)
            found = objects.attributes(value)
            if is_a(value, Module):  # A copy of a model is as deep as the model.
                for layer in _values(found.get("_modules")):
                    self._weigh(holder, layer, weight, depth)
                found = {name: found.get(name) for name in ("_parameters", "_buffers")}
            inner = found.values()
        holder.objects += weight
        for item in inner:
            self._weigh(holder, item, weight, depth + 1)


def _values(container: Any) -> list[Any]:
    base = objects.container_type(container)
    return [] if base is None else objects.sample(container, base, sys.maxsize)[0]


def _is_instance(value: object) -> bool:
    plain = id(type(value)) in ATOMS or is_a(value, Tensor) or is_a(value, np.ndarray)
    return not plain and objects.container_type(value) is None
