"""Wrap functions of other libraries, and put them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Replacements:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, wrap: Callable[[Function], Function], *aliases: tuple[Any, str]) -> None:
        """Replace one function, also under the other names that it has."""
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrap(original))
        for place in ((owner, name), *aliases):
            self._put(*place, original, wrapper)

    def _put(self, owner: Any, name: str, original: Function, wrapper: Function) -> None:
        inherited = name not in vars(owner)
        setattr(owner, name, wrapper)

        def undo() -> None:
            # If someone has wrapped ours in turn, it must stay. It then only passes calls on.
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if inherited else setattr(owner, name, original)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
