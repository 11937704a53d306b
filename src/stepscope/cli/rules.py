"""`stepscope rules`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from stepscope.cli.options import Config, checked_settings


def rules(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The rule to explain.")] = None,
    config: Config = None,
) -> None:
    """List the rules, or explain one."""
    from stepscope.rules.registry import known_rules, rule_named
    from stepscope.views import reference, terminal

    known, broken = known_rules(checked_settings(config))
    for error in broken.values():
        print(f"stepscope: {error}", file=sys.stderr)
    width = terminal.width(sys.stdout)
    lines = reference.index(known, width) if name is None else reference.page(rule_named(name, known), width)
    terminal.show(lines, sys.stdout)
