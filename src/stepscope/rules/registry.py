"""The rules that exist. A module in one of the group packages is all that it takes to add one."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from stepscope.format.errors import unknown_name
from stepscope.format.settings import Settings
from stepscope.rules.rule import Rule

GROUPS = ("numerics", "learning", "loop", "data", "performance")


@functools.cache
def all_rules() -> dict[str, type[Rule]]:
    found = {}
    for group in GROUPS:
        package = importlib.import_module(f"stepscope.rules.{group}")
        for listed in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for value in vars(importlib.import_module(listed.name)).values():
                if isinstance(value, type) and issubclass(value, Rule) and value.__module__ == listed.name:
                    found[value.name] = value
    return found


def group_of(rule: type[Rule]) -> str:
    return rule.__module__.split(".")[-2]


def rule_named(name: str) -> type[Rule]:
    rule = all_rules().get(name.lower().replace("-", "_"))
    if rule is None:
        raise unknown_name("rule", name, all_rules())
    return rule


def configured_rules(settings: Settings) -> list[Rule]:
    """A fresh instance of each rule that the settings leave on."""
    ignored = {rule_named(name) for name in settings.ignore}
    parameters = {rule_named(name): values for name, values in settings.rules.items()}
    chosen = [rule for rule in all_rules().values() if rule in parameters or not rule.opt_in]
    rules = [rule.configured(parameters.get(rule, {})) for rule in chosen]
    return [rule for rule in rules if type(rule) not in ignored]
