"""`stepscope ls`."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from stepscope.cli.options import Json
from stepscope.format.errors import StepscopeError


def ls(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A folder of runs. Default: ./stepscope-runs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List runs with their status and worst finding, oldest first."""
    from dataclasses import asdict

    from stepscope.format.files import strict_json
    from stepscope.format.layout import DEFAULT_ROOT
    from stepscope.store.catalog import list_runs
    from stepscope.views import listing, terminal

    if folder is not None and not folder.is_dir():
        raise StepscopeError(f"{folder} is not a folder. Name one that holds runs.")
    with contextlib.redirect_stdout(sys.stderr):  # A user's rule may print.
        entries = [listing.describe(run) for run in list_runs(folder or DEFAULT_ROOT)]
    if as_json:
        print(strict_json([asdict(entry) for entry in entries], indent=2))
    elif entries:
        terminal.show(listing.table(entries), sys.stdout)
    else:
        print(f"No runs in {folder or DEFAULT_ROOT}. `stepscope run train.py` records one.", file=sys.stderr)
