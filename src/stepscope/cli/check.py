"""`stepscope check`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from stepscope.cli.options import Json, RunArgument, checked_settings


def check(
    run: RunArgument = None,
    as_json: Json = False,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Judge by these settings, not those that the run had.")
    ] = None,
) -> None:
    """Apply the rules to a live or recorded run."""
    from stepscope.rules.engine import diagnose
    from stepscope.store.catalog import find_run
    from stepscope.store.reader import Store
    from stepscope.views import terminal
    from stepscope.views.overview import Overview
    from stepscope.views.summary import summary

    store = Store(find_run(run))
    diagnosis = diagnose(store, None if config is None else checked_settings(config))
    if as_json:
        print(diagnosis.to_json())
        for note in store.skipped():
            print(f"stepscope: {note}", file=sys.stderr)
    else:
        terminal.show(summary(Overview(store, diagnosis), terminal.width(sys.stdout), fit_screen=False), sys.stdout)
