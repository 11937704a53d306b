"""The reference of the rules, made from their docstrings and parameters."""

from __future__ import annotations

import dataclasses
import re
import textwrap

from rich.text import Text

from stepscope.rules.registry import all_rules, group_of
from stepscope.rules.rule import Rule


def headline(rule: type[Rule]) -> str:
    return rule.description().partition("\n")[0]


def _parameters(rule: type[Rule]) -> list[tuple[str, object, str]]:
    return [(field.name, field.default, field.metadata["meaning"]) for field in dataclasses.fields(rule)]


def index(width: int) -> list[Text]:
    lines, group = [], None
    indent = max(map(len, all_rules())) + 4
    for name, rule in all_rules().items():
        if group_of(rule) != group:
            group = group_of(rule)
            lines.append(Text(group, "dim"))
        first, *rest = textwrap.wrap(headline(rule), max(width - indent, 20))
        lines += [
            Text.assemble((f"  {name}".ljust(indent), "bold"), first),
            *(Text(" " * indent + r) for r in rest),
        ]
    return [*lines, Text("`stepscope rules NAME` explains one.", "dim")]


def page(rule: type[Rule], width: int) -> list[Text]:
    lines = [Text.assemble((rule.name, "bold"), (f" ({group_of(rule)})", "dim"))]
    for paragraph in rule.description().split("\n\n"):
        heading = re.match(r"\*\*(.+?)\*\*", paragraph)
        first, *rest = map(Text, textwrap.wrap(paragraph.replace("**", ""), width, break_on_hyphens=False))
        first.stylize("bold", 0, len(heading[1]) if heading else 0)
        lines += [Text(), first, *rest]
    if _parameters(rule):
        lines += [
            Text(),
            Text.assemble(("Parameters", "bold"), f", under [rules.{rule.name}] in stepscope.toml:"),
        ]
    for name, default, meaning in _parameters(rule):
        lines.append(Text(f"  {name} = {default}"))
        lines += [Text(f"      {line}", "dim") for line in textwrap.wrap(meaning, width - 6)]
    return lines


def markdown() -> str:
    """The content of `docs/rules.md`."""
    parts = [
        "# Rules",
        "<!-- Generated from the rules' docstrings by `make docs`. -->",
        "`stepscope rules NAME` prints the same text. [Settings](settings.md) shows how to change a parameter or\n"
        "switch a rule off.",
        "\n".join(
            ["| Group | Rule | Finds |", "|---|---|---|"]
            + [f"| {group_of(rule)} | [`{name}`](#{name}) | {headline(rule)} |" for name, rule in all_rules().items()]
        ),
    ]
    for name, rule in all_rules().items():
        parts += [f"## {name}", rule.description()]
        if rule.explains:
            parts.append(f"**Folds under it:** {', '.join(f'`{symptom}`' for symptom in rule.explains)}.")
        if rows := [f"| `{key}` | {default} | {meaning} |" for key, default, meaning in _parameters(rule)]:
            parts.append("\n".join(["| Parameter | Default | Meaning |", "|---|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(markdown(), end="")
