"""`stepscope rules`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer


def rules(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The rule to explain.")] = None,
) -> None:
    """List the rules, or explain one."""
    from stepscope.rules.registry import rule_named
    from stepscope.views import reference, terminal

    width = terminal.width(sys.stdout)
    terminal.show(reference.index(width) if name is None else reference.page(rule_named(name), width), sys.stdout)
