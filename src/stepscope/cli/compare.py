"""`stepscope compare`."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated

import typer

from stepscope.cli.options import Json


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A run's folder or name.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The run to compare it with.")],
    as_json: Json = False,
    tolerance: Annotated[
        float, typer.Option(metavar="SHARE", min=0, max=1, help="Take numbers this close for equal, such as 1e-4.")
    ] = 0.0,
) -> None:
    """Say how two runs differ, and where they part."""
    from stepscope.rules.engine import diagnose
    from stepscope.store.catalog import find_run
    from stepscope.store.reader import Store
    from stepscope.views import terminal
    from stepscope.views.compare import facts, text
    from stepscope.views.overview import Overview

    stores = [Store(find_run(run)) for run in (a, b)]
    with contextlib.redirect_stdout(sys.stderr):  # A user's rule may print.
        first, second = (Overview(store, diagnose(store)) for store in stores)
    comparison = facts.compare(first, second, tolerance)
    if as_json:
        print(comparison.to_json())
    else:
        terminal.show(text.lines(comparison, terminal.width(sys.stdout)), sys.stdout)
    for store in stores:
        for note in store.damage:
            print(f"stepscope: {store.folder}: {note}", file=sys.stderr)
