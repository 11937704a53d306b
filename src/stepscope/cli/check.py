"""`stepscope check`."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from stepscope.cli.options import FailOn, Json, RunArgument, checked_settings, checked_severity


def check(
    run: RunArgument = None,
    as_json: Json = False,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Judge by these settings, not those that the run had.")
    ] = None,
    fail_on: FailOn = None,
) -> None:
    """Apply the rules to a live or recorded run."""
    from stepscope.rules.engine import diagnose
    from stepscope.store.catalog import find_run
    from stepscope.store.reader import Store
    from stepscope.views import gate, terminal, wording
    from stepscope.views.overview import Overview
    from stepscope.views.summary import summary

    severity = None if fail_on is None else checked_severity(fail_on)
    store = Store(find_run(run))
    with contextlib.redirect_stdout(sys.stderr):  # A user's rule may print.
        diagnosis = diagnose(store, None if config is None else checked_settings(config))
    for name in diagnosis.failed:
        print(wording.printable(f"stepscope: the rule {name} failed ({diagnosis.reasons[name]})."), file=sys.stderr)
    if as_json:
        print(diagnosis.to_json())
        for note in store.skipped():
            print(f"stepscope: {note}", file=sys.stderr)
    else:
        terminal.show(summary(Overview(store, diagnosis), terminal.width(sys.stdout), fit_screen=False), sys.stdout)
    if severity is not None and (refusal := gate.refusal(Overview(store, diagnosis), severity)):
        print(f"stepscope: {refusal.message}", file=sys.stderr)
        raise typer.Exit(refusal.exit_code)
