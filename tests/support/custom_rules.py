"""Rule files, as users write them."""

from support.commands import write

HEAD = """
import pathlib, sys, time
from dataclasses import dataclass
from stepscope.rules import NoData, Rule, parameter
"""

# It needs only `stepscope.log`, so a script sets it off without waiting for torch.
TOO_HOT = '''
@dataclass
class TooHot(Rule):
    """The logged heat is too high."""

    limit: float = parameter(100.0, "the highest heat")

    def __post_init__(self):
        self.first = {}

    def observe(self, new):
        for row in new.scalars.itertuples():
            if row.name == "heat" and row.value > self.limit:
                self.first.setdefault(row.attempt, row.step)

    def findings(self):
        return [
            self.finding("error", step, "oven", message="It is too hot.", fix="Cool it.", attempt=attempt)
            for attempt, step in self.first.items()
        ]
'''


def broken(observe="pass", findings="return []"):
    return f"""
class Broken(Rule):
    def observe(self, new):
        {observe}

    def findings(self):
        {findings}
"""


def install(source=TOO_HOT, settings=""):
    """Write the rules, and the local settings that name them."""
    write("mine.py", HEAD + source)
    write("stepscope.toml", f'rule_files = ["mine.py"]\n{settings}\n')
