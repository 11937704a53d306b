"""Switching a trial's refreshing, and parsing a rule's parameters, which come as text."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from stepscope.compat.smdebug.exceptions import SMDebugValueError

_Trials = TypeVar("_Trials")


@contextlib.contextmanager
def _refreshing(trials: _Trials, on: bool) -> Iterator[_Trials]:
    listed: list[Any] = list(trials) if isinstance(trials, (list, tuple)) else [trials]
    before = [trial.dynamic_refresh for trial in listed]
    for trial in listed:
        trial.dynamic_refresh = on
    try:
        yield trials
    finally:
        for trial, was_on in zip(listed, before):
            trial.dynamic_refresh = was_on


def no_refresh(trials: _Trials) -> contextlib.AbstractContextManager[_Trials]:
    """Inside, a trial or a list of them does not look for new steps."""
    return _refreshing(trials, False)


def refresh(trials: _Trials) -> contextlib.AbstractContextManager[_Trials]:
    return _refreshing(trials, True)


def parse_bool(arg: object, default: bool) -> bool:
    if arg is None:
        return default
    if arg not in (True, "true", "True", False, "false", "False"):
        raise SMDebugValueError(f"{arg!r} stands for a boolean. Write true or false.")
    return arg in (True, "true", "True")


def parse_list_from_str(arg: str | list[str] | None, delimiter: str = ",") -> list[str]:
    return arg.split(delimiter) if arg and isinstance(arg, str) else list(arg or ())
