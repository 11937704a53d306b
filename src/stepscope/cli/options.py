"""The arguments that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from stepscope.format.settings import Settings

RunArgument = Annotated[
    str | None,
    typer.Argument(metavar="[RUN]", help="A run's folder or name. Default: the newest in ./stepscope-runs."),
]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Settings file. Default: stepscope.toml, or [tool.stepscope] in pyproject.toml."),
]
Out = Annotated[
    str | None, typer.Option(metavar="DIR", help="The run's folder. Default: a new one in ./stepscope-runs.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def checked_settings(config: Path | None) -> Settings:
    from stepscope.format.settings_file import load_settings

    settings = load_settings(config)
    if settings.rules or settings.ignore:  # Only then, because loading the rules delays the script.
        from stepscope.rules.registry import configured_rules

        configured_rules(settings)
    return settings
