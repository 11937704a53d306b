"""The one error that stepscope raises for bad input."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class StepscopeError(Exception):
    """Input that stepscope cannot use. The message is one line that names the cause and the way out."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> StepscopeError:
    """Build the error for a name that does not exist, with the nearest one that does."""
    choices = sorted(known)
    wanted = name.lower().replace("-", "_")
    nearest = difflib.get_close_matches(wanted, choices, n=1) or [c for c in choices if wanted in c]
    way_out = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices) or 'none'}."
    return StepscopeError(f"unknown {what} {name!r}. {way_out}")


def reason(error: BaseException) -> str:
    """Say in one line why something failed."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
