"""What the rules on tensors of the user's choice have in common."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from stepscope.format.errors import unknown_name
from stepscope.format.saving import COLLECTIONS, Selection
from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.rules.streak import Streaks
from stepscope.store.samples import Sample, Stat
from stepscope.store.tables import Tables

TensorKey = tuple[str, int, str, str, str]  # Worker, attempt, model, kind and name.


@dataclass
class OnSelectedTensors(Rule):
    opt_in = True

    tensor_regex: str = parameter("", "tensors whose name contains a match")
    collection_names: str = parameter("", "and those of these collections, such as weights,gradients. Neither: all")

    def __post_init__(self) -> None:
        names = [name.strip() for name in self.collection_names.split(",") if name.strip()]
        for name in names:
            if name not in COLLECTIONS:
                raise unknown_name("collection", name, COLLECTIONS)
        self._selections = [Selection(name, 1) for name in names]
        self._streaks: Streaks[TensorKey, str] = Streaks()

    def selected(self, new: Tables) -> Iterator[tuple[TensorKey, Sample, Stat]]:
        everything = not (self.tensor_regex or self._selections)
        for sample in new.samples:
            for stat in (stat for kind, stats in sample.kinds.items() if kind != "update" for stat in stats):
                named = self.tensor_regex and re.search(self.tensor_regex, stat.name)
                if not stat.call and (
                    everything or named or any(s.holds(stat.kind, stat.name) for s in self._selections)
                ):
                    yield (*sample.key, stat.kind, stat.name), sample, stat

    def first_lasting(self, samples: int, fix: str) -> list[Finding]:
        """One finding for the tensors whose evidence, a predicate, has held in so many samples up to the latest."""
        if not self._streaks.has_data:
            raise NoData("no sampled tensor matches its selection")
        hit = sorted(self._streaks.lasting(samples), key=lambda pair: (pair[1].since, pair[0]))
        if not hit:
            return []
        (worker, attempt, model, kind, name), streak = hit[0]
        names = list(dict.fromkeys(key[4] for key, _ in hit))
        more = f" So do {len(names) - 1} more of the selected tensors." if len(names) > 1 else ""
        message = f"This {kind} {streak.latest}.{more}"
        evidence = {"worker": worker, "attempt": attempt, "model": model, "tensors": names[:20]}
        return [self.finding("warning", streak.since, name, message=message, fix=fix, **evidence)]  # type: ignore[arg-type]
