"""The sentences that the rules on idle processors share, and the time of each operator on the host."""

from __future__ import annotations

import collections

from stepscope.rules.blame import LEAST_SHARE, Blame
from stepscope.rules.machines import mean
from stepscope.rules.workload import Workload
from stepscope.store.tables import Tables

_MOST_OPERATORS = 2048


def gpu_load(load: Workload) -> str:
    return f"{load.gpu_name} is {mean(load.gpu_percent):.0f}% busy during training"


def gain(share: float) -> str:
    """What it would bring to be rid of this share of each step."""
    return f"up to {1 / max(1 - share, 0.01):.1f} times as fast"


def part_of_step(load: Workload, ms: float) -> str:
    return f"{ms / load.step.total_ms:.0%} of each {load.step.total_ms:,.{int(load.step.total_ms < 10)}f} ms step"


def blamed(load: Workload, blame: Blame) -> str:
    """Where the time outside the model went, as the end of a clause. Empty if nothing stands out."""
    if load.waits_for_workers:
        culprit = blame.culprit(load.worker, ("data",), in_loader=True)
    else:
        culprit = blame.culprit(load.worker, ("data", "other"))
    return f", {culprit}" if culprit else ""


class HostOperators:
    def __init__(self) -> None:
        self._ms: dict[tuple[str, int], dict[str, float]] = collections.defaultdict(dict)

    def observe(self, new: Tables) -> None:
        for row in new.rows("spans"):
            if row["kind"] == "operator" and row["self_ms"]:
                own = self._ms[row["worker"], row["attempt"]]
                if len(own) < _MOST_OPERATORS or row["name"] in own:
                    own[row["name"]] = own.get(row["name"], 0.0) + row["self_ms"]

    def blamed(self, load: Workload) -> str:
        """A sentence, with a space in front, on the operator that stands out. Empty if none does."""
        own = self._ms.get(load.worker)
        if not own:
            return ""
        name = max(sorted(own), key=own.__getitem__)
        share = own[name] / sum(own.values())
        return f" `{name}` takes {share:.0%} of the operators' time on the host." if share >= LEAST_SHARE else ""
