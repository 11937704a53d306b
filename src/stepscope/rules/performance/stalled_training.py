from __future__ import annotations

from dataclasses import dataclass

from stepscope.rules import hangs
from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, Rule
from stepscope.store.tables import Event, Tables

_FIXES = {
    "absent": "Every rank must reach every collective. Take collectives out of branches that only some ranks enter, "
    "and give all ranks the same number of batches, or use `model.join()`.",
    "mismatch": "All ranks must call the same collectives in the same order. Take this one out of its branch, and give "
    "all ranks the same number of batches, or use `model.join()`.",
    "together": "The ranks agree on the call. Check that its tensors have the same shape on each, and the network "
    "between them. TORCH_DISTRIBUTED_DEBUG=DETAIL compares the shapes.",
    "data": "See what that line waits for. A lock, connection or thread pool that was made before the loader's workers "
    "were forked can block them: make it in `worker_init_fn`, or try num_workers=0.",
    "alone": "See what that line waits for. If so long a pause is meant, set --stall-timeout above it.",
}


@dataclass
class StalledTraining(Rule):
    """The job has stopped making steps.

    **Harm.** It holds its machines and does nothing, until a back end's timeout ends it or for ever.

    **Fix.** The finding names the rank that the others wait for, and its line. The report has every stack.
    `--stop-on stalled_training` ends such a job.

    **What can fool it.** The timeout is 30 seconds, or five times the longest step if that is more. It does not
    run out while the job reads, writes or moves through its code, and is ten times as long while the job computes
    at one place or rests between steps. `--stall-timeout` sets one that has no such exceptions. If steps follow after
    all, the finding becomes a note.
    """

    explains = ("cpu_bottleneck", "io_bottleneck", "low_gpu_utilization", "max_initialization_time")

    def __post_init__(self) -> None:
        self._has_steps = False
        self._stalls: dict[int, tuple[Event, float | None]] = {}  # By attempt, with the length once it is over.

    def observe(self, new: Tables) -> None:
        self._has_steps = self._has_steps or new.has("steps")
        for event in new.events("stall", "stall_over"):
            if event.kind == "stall":
                self._stalls[event.attempt] = event, None
            elif event.attempt in self._stalls:
                self._stalls[event.attempt] = self._stalls[event.attempt][0], event.data["quiet_seconds"]

    def findings(self) -> list[Finding]:
        if not self._has_steps and not self._stalls:
            raise NoData("no step was seen")
        return [found for stall in self._stalls.values() if (found := self._judge(*stall))]

    def _judge(self, stall: Event, length: float | None) -> Finding | None:
        groups = [hangs.Seen.of(group) for group in stall.data["stacks"]]
        if (verdict := hangs.verdict(groups)) is None:
            return None
        quiet, suspect = stall.data["quiet_seconds"], verdict.suspect
        if length is None:
            opening = f"No step has ended for {quiet:,.0f} s."
        else:
            opening = f"No step ended for {length:,.0f} s, and then the job went on. After {quiet:,.0f} s:"
        # A rank that has ended has no line, so the line of those that wait for it is the one to look at.
        where = suspect.where or next((group.where for group in groups if group.waits_in), None)
        return self.finding(
            "info" if length is not None else "error" if stall.data["certain"] else "warning",
            stall.step,
            "",
            message=f"{opening} {verdict.story}",
            fix=_FIXES[verdict.kind if length is None else "alone"],
            where=where,
            worker=suspect.workers[0],
            attempt=stall.attempt,
            quiet_seconds=float(quiet),
            timeout_seconds=float(stall.data["timeout_seconds"]),
            stacks=[{"workers": list(group.workers), "frames": list(group.frames)} for group in groups],
        )
