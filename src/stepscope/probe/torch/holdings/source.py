"""What the user's source says of a holder: which line adds to it, and whether anything ever takes from it.

The text is searched rather than parsed, since parsing it would print its warnings again.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

from stepscope.probe import callsite
from stepscope.probe.torch.holdings.holders import Place

_DETACHED = re.compile(r"\.(item|detach|tolist|numpy)\(|\.data\b|float\(")
_CONDITIONS = ("if", "elif", "else", "except", "case")
_LOOPS = ("for", "while")


class Site(NamedTuple):
    where: str | None = None
    only_grows: bool = False  # It is made once, is added to unconditionally, and is never cut or measured.


def site_of(place: Place, files: list[str], *, has_graphs: bool) -> Site:
    """`files` are the user's, for a holder that the file of its owner does not add to."""
    word = re.escape(place.word)
    keys = re.search(r"\['(\w+)'\]$", place.name)
    index = r"(?:\[[^\]]*\])*"
    adds = re.compile(
        rf"\b{word}(?:{index}\s*(?:\.(?:append|appendleft|extend|add|insert|setdefault)\(|\+=)|\[.+\]\s*=[^=]"
        rf"|\s*=[^=].*\b{word}\b)"
    )
    own = [] if place.file is None else [place.file]
    is_local = place.frame is not None or place.closure_line is not None
    for file in own if is_local else dict.fromkeys(own + files):
        lines = [line.partition("#")[0].rstrip() for line in linecache.getlines(file)]
        scope = _scope(lines, place)
        spelled = place.word if file == place.file else f".{place.word}"  # Elsewhere it is reached through its owner.
        found = [n for n in scope if spelled in lines[n] and adds.search(lines[n])]
        if found:
            likeliest = min(
                found,
                key=lambda n: (bool(keys and keys[1] not in lines[n]), has_graphs and bool(_DETACHED.search(lines[n]))),
            )
            others = [] if is_local else [other for other in files if other != file]
            endless = _only_grows(place, lines, scope, found) and not any(_mentions(place.word, f) for f in others)
            return Site(f"{callsite.short_path(file)}:{likeliest + 1}", endless)
    return Site()


def _mentions(word: str, file: str) -> bool:
    return any(word in line for line in linecache.getlines(file))


def _only_grows(place: Place, lines: list[str], scope: range, adding: list[int]) -> bool:
    word = re.escape(place.word)
    mentions = [n for n in scope if re.search(rf"\b{word}\b", lines[n]) and n not in adding]
    made = [n for n in mentions if re.search(rf"\b{word}\b[^=()]*=[^=]", lines[n])]
    in_loop = [n for n in mentions if set(_blocks_around(lines, n)) & set(_LOOPS) or _first_word(lines[n]) == "while"]
    elsewhere = [
        n for n in mentions if n not in made and _function_of(lines, n) not in (None, _function_of(lines, adding[0]))
    ]
    cut = re.compile(rf"\b{word}\b.*\.(pop|popleft|clear|remove)\(|\bdel\b|\blen\(")
    return (
        len(made) == 1
        and not in_loop
        and not elsewhere
        and not any(cut.search(lines[n]) for n in mentions if _function_of(lines, n) is not None)
        and all(".append(" in lines[n] and not _is_conditional(lines, n) for n in adding)
        and _is_made_once(place, lines, made[0])
    )


def _is_conditional(lines: list[str], number: int) -> bool:
    inner_first = [_first_word(lines[number]), *_blocks_around(lines, number)]
    loops = [n for n, block in enumerate(inner_first) if block in _LOOPS]
    # What is outside all loops, such as the test of `__name__`, is decided once.
    return any(block in _CONDITIONS for block in inner_first[: loops[-1] if loops else None])


def _is_made_once(place: Place, lines: list[str], number: int) -> bool:
    if place.closure_line is not None:
        return True
    if place.frame is None:
        function = _function_of(lines, number)
        return function is None or "__init__" in lines[function]
    caller = place.frame.f_back
    while caller is not None and callsite.is_users(file := caller.f_code.co_filename):
        if set(_blocks_around(linecache.getlines(file), (caller.f_lineno or 1) - 1)) & set(_LOOPS):
            return False
        if caller.f_code.co_name == "<module>":
            return True
        caller = caller.f_back
    return False  # A library may call the function for each epoch.


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _first_word(line: str) -> str:
    return re.split(r"\W", line.strip().removeprefix("async "), maxsplit=1)[0]


def _headers(lines: list[str], number: int) -> Iterator[int]:
    """The lines that open the blocks around a line, innermost first, up to its function's."""
    indent = _indent(lines[number]) if number < len(lines) else 0
    for n in range(min(number, len(lines)) - 1, -1, -1):
        if (word := _first_word(lines[n])) and _indent(lines[n]) < indent:
            indent = _indent(lines[n])
            yield n
            if word == "def":
                return


def _blocks_around(lines: list[str], number: int) -> list[str]:
    return [_first_word(lines[n]) for n in _headers(lines, number)]


def _function_of(lines: list[str], number: int) -> int | None:
    return next((n for n in _headers(lines, number) if _first_word(lines[n]) == "def"), None)


def _scope(lines: list[str], place: Place) -> range:
    """The lines of the function that a variable belongs to, or all of them."""
    inside = place.closure_line if place.frame is None else place.frame.f_lineno
    first = None if inside is None else _function_of(lines, inside - 1)
    if inside is None or first is None:
        return range(len(lines))
    ends = (
        n for n in range(inside, len(lines)) if _first_word(lines[n]) and _indent(lines[n]) <= _indent(lines[first])
    )
    return range(first, next(ends, len(lines)))
