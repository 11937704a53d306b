"""Finds a random generator that a dataset draws from. Each loader worker gets a copy, in the same state.

PyTorch reseeds the global generators in its workers, but knows nothing of these.
"""

from __future__ import annotations

import random
import sys
from types import CodeType, FunctionType
from typing import Any

import torch

_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
_RESEEDING = {
    "get_worker_info",
    "seed",
    "manual_seed",
    "initial_seed",
    "default_rng",
    "RandomState",
    "Random",
    "getpid",
}
_ITEMS = 8


def shared_generator(owner: Any, path: str = "dataset", depth: int = 4) -> str | None:
    """The name of one, going by the names in the code that fetches a sample. Nothing is called."""
    if isinstance(owner, (list, tuple)):
        found = (shared_generator(item, f"{path}[{n}]", depth - 1) for n, item in enumerate(owner[:_ITEMS]) if depth)
        return next(filter(None, found), None)
    attributes = getattr(owner, "__dict__", None)
    if not depth or not isinstance(attributes, dict) or isinstance(owner, (torch.Tensor, type)):
        return None
    functions = [owner] if isinstance(owner, FunctionType) else _methods(type(owner))
    names = {name for function in functions for name in _names(function.__code__)}
    if not names.isdisjoint(_RESEEDING):
        return None
    for name in sorted(names):
        if name in attributes:
            value = attributes[name]
            inner = f"{path}.{name}" if _is_generator(value) else shared_generator(value, f"{path}.{name}", depth - 1)
            if inner is not None:
                return inner
        elif any(_is_generator(function.__globals__.get(name)) for function in functions):
            return name
    return None


def _is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")  # Slow to import, and without it there is none of its kind.
    kinds = (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def _methods(kind: type) -> list[FunctionType]:
    """The methods that fetch a sample, and those that they name."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    found: dict[str, FunctionType] = {}
    waiting = list(_ENTRIES)
    while waiting:
        name = waiting.pop()
        member = getattr(members.get(name), "fget", members.get(name))
        if name not in found and isinstance(member, FunctionType):
            found[name] = member
            waiting += _names(member.__code__)
    return list(found.values())


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(n for inner in code.co_consts if isinstance(inner, CodeType) for n in _names(inner))]
