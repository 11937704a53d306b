"""The formats that `stepscope export` knows."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stepscope.views.exports import perfetto
from stepscope.views.overview import Overview


class Format(NamedTuple):
    default_name: str  # In the run's folder.
    suffixes: tuple[str, ...]
    # Takes the training steps to export, or None for all. Returns what the user should know, such as what was left out.
    write: Callable[[Overview, Path, range | None], list[str]]


FORMATS = {"perfetto": Format("trace.json", (".json", ".json.gz"), perfetto.write)}
