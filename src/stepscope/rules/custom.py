"""Users' own rules, from files and from the entry points of installed packages."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from stepscope import compat
from stepscope.format.errors import StepscopeError, reason
from stepscope.format.layout import shortest
from stepscope.rules.finding import SEVERITIES
from stepscope.rules.rule import Rule
from stepscope.rules.time_limit import call_within

ENTRY_POINT_GROUP = "stepscope.rules"

_LOADING_FACTOR = 3  # Imports may take longer than any one call of a rule.
_numbers = itertools.count()


def from_file(path: str, seconds: float) -> list[type[Rule]]:
    origin = shortest(Path(path))
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise StepscopeError(f"cannot read the rules in {origin}: {reason(error)}. Check rule_files.") from None
    return _load(lambda: _execute(path, source), origin, path, seconds)


@functools.cache
def entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    return {point.name: point for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


def from_entry_point(name: str, seconds: float) -> list[type[Rule]]:
    point = entry_points()[name]
    return _load(point.load, f"the entry point {name} ({point.value})", None, seconds)


@functools.cache
def _execute(path: str, source: bytes) -> ModuleType:
    # Not imported, so it leaves no __pycache__, and its name cannot shadow a real module.
    module = ModuleType(f"_stepscope_rule_file_{next(_numbers)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _load(load: Callable[[], object], origin: str, path: str | None, seconds: float) -> list[type[Rule]]:
    if "smdebug" not in sys.modules:  # A rule may have been written for it.
        compat._alias()
    loaded = call_within(load, _LOADING_FACTOR * seconds)
    if isinstance(loaded, BaseException):
        lines = [frame.lineno for frame in traceback.extract_tb(loaded.__traceback__) if frame.filename == path]
        place = f"{origin}:{lines[-1]}" if lines else origin
        raise StepscopeError(f"cannot load the rules in {place}: {reason(loaded).rstrip('.')}.")
    candidates = [loaded]
    if isinstance(loaded, ModuleType):
        own = f"{loaded.__name__}."
        candidates = [v for v in vars(loaded).values() if isinstance(v, type) and f"{v.__module__}.".startswith(own)]
    classes: list[Any] = [value for value in dict.fromkeys(candidates) if isinstance(value, type) and _is_rule(value)]
    bases = {base for rule in classes for base in rule.__mro__[1:] if inspect.isabstract(base)}
    rules = [rule for rule in classes if rule not in bases and not rule.__name__.startswith("_")]
    if not rules:
        raise StepscopeError(f"{origin} defines no rule. A rule is a subclass of stepscope.rules.Rule.")
    rules = [
        rule if issubclass(rule, Rule) or inspect.isabstract(rule) else rule._as_stepscope_rule() for rule in rules
    ]
    for rule in rules:
        if flaw := _flaw(rule):
            raise StepscopeError(f"the rule {rule.__name__} in {origin} {flaw}.")
    return rules


def _is_rule(value: type) -> bool:
    return issubclass(value, Rule) or hasattr(value, "_as_stepscope_rule")


def _flaw(rule: type[Rule]) -> str | None:
    if inspect.isabstract(rule):
        return f"needs the method {min(rule.__abstractmethods__)}"
    is_decorated = "__dataclass_fields__" in vars(rule)
    needs_it = "__post_init__" in vars(rule) or any(isinstance(v, dataclasses.Field) for v in vars(rule).values())
    if needs_it and not is_decorated:
        return "needs @dataclass above it"
    for field in dataclasses.fields(rule):
        if not isinstance(field.default, bool | int | float | str):
            return f"needs a number, text or boolean as the default of {field.name}. Keep state in __post_init__"
    if not isinstance(rule.explains, tuple | list):
        return 'must give `explains` as a tuple, such as ("overfit",)'
    return "is named like a severity. Rename it" if rule.name in SEVERITIES else None
