"""Find and read the settings file."""

from __future__ import annotations

import codecs
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from stepscope.format.errors import StepscopeError, reason
from stepscope.format.settings import Settings

MAX_BYTES = 1 << 20


def load_settings(config: Path | None = None) -> Settings:
    """Read `config`, or else the nearest `stepscope.toml` or `[tool.stepscope]` at or above this folder."""
    path = config or find_settings()
    if path is None:
        return Settings()
    settings = _parse(path, _read(path))
    files = [os.path.abspath(path.parent / os.path.expanduser(file)) for file in settings.rule_files]
    return replace(settings, rule_files=list(dict.fromkeys(files)))


def find_settings() -> Path | None:
    here = Path.cwd()
    for folder in (here, *here.parents):
        for path in (folder / "stepscope.toml", folder / "pyproject.toml"):
            if not path.is_file():
                continue
            # A pyproject.toml without our table is not ours to judge, even if it is broken.
            if path.name == "stepscope.toml" or "tool.stepscope" in _read(path).lower():
                return path
        if (folder / ".git").exists():
            break
    return None


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StepscopeError(f"cannot read settings from {path}: {reason(error)}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise StepscopeError(f"{path} is over 1 MB, so it is no settings file. Check the path.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # What PowerShell's `>` writes.
        text = raw.decode("utf-16", "replace")
    else:
        text = raw.decode("utf-8-sig", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")


def _parse(path: Path, text: str) -> Settings:
    import tomllib  # Python 3.11. Older interpreters get their settings from the run's manifest.

    try:
        table = _normalise(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise StepscopeError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    tools = table.get("tool")
    if path.name == "pyproject.toml" or (isinstance(tools, dict) and "stepscope" in tools):
        table = tools.get("stepscope", {}) if isinstance(tools, dict) else {}
    try:
        if not isinstance(table, dict):
            raise StepscopeError("tool.stepscope must be a table. Write [tool.stepscope] on its own line.")
        return Settings.from_user(table)
    except StepscopeError as error:
        raise StepscopeError(f"{path}: {error}") from None


def _normalise(value: Any) -> Any:
    """Let keys be written in any letter case, and with hyphens."""
    if isinstance(value, list):
        return [_normalise(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key.lower().replace("-", "_"): _normalise(item) for key, item in value.items()}
