"""Wrap functions of other libraries, and put them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Replacements:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owners: list[Any], name: str, wrap: Callable[[Function], Function]) -> None:
        """Replace one function, under each of the classes or modules that have it."""
        original = getattr(owners[0], name)
        wrapper = functools.wraps(original)(wrap(original))
        for owner in owners:
            inherited = name not in vars(owner)
            setattr(owner, name, wrapper)

            def undo(owner: Any = owner, inherited: bool = inherited) -> None:
                # If someone has wrapped ours in turn, it must stay. It then only passes calls on.
                if vars(owner).get(name) is wrapper:
                    delattr(owner, name) if inherited else setattr(owner, name, original)

            self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
