from __future__ import annotations

import math
from dataclasses import dataclass

from stepscope.rules import idleness
from stepscope.rules.finding import Finding
from stepscope.rules.machines import mean, percentile
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.rules.workload import LONG_WAIT_SHARE, PATIENCE, WINDOW, Workload, Workloads
from stepscope.store.tables import Tables

_SAFE_MEMORY_PERCENT = 90.0


@dataclass
class BatchSize(Rule):
    """The batch is too small to keep the GPU busy, and there is memory for a larger one.

    **Harm.** The GPU finishes each kernel before the next is launched, so a larger batch would cost little more time.

    **Fix.** Raise the batch size, and tune the learning rate to it. Or use a smaller GPU.

    **What can fool it.** A small batch may be what the training needs, so this is only a note. It is silent if the
    GPU waits for data or for the script, which a larger batch does not mend. Memory that a framework has reserved
    counts as used.
    """

    cpu_threshold_p95: float = parameter(
        90.0, "percent of its cores that the job's use stays below, at the 95th percentile", most=100
    )
    gpu_threshold_p95: float = parameter(60.0, "the same for the GPU's use", most=100)
    gpu_memory_threshold_p95: float = parameter(45.0, "and for the GPU's memory", most=100)
    patience: int = parameter(10, PATIENCE)
    window: int = parameter(0, WINDOW)

    def __post_init__(self) -> None:
        self._workloads = Workloads()
        self._operators = idleness.HostOperators()

    @classmethod
    def by_default_finds(cls, load: Workload) -> bool:
        return cls()._has_room(load)

    def observe(self, new: Tables) -> None:
        self._workloads.observe(new)
        self._operators.observe(new)

    def findings(self) -> list[Finding]:
        return self._workloads.judge(self._judge, self.patience, self.window)

    def _has_room(self, load: Workload) -> bool:
        samples, step = load.training, load.step
        return (
            percentile(load.gpu_percent, 95) < self.gpu_threshold_p95
            and load.gpu_memory_percent < self.gpu_memory_threshold_p95
            and not percentile(100 * samples.job_cpu_cores / samples.cpu_limit, 95) >= self.cpu_threshold_p95
            and not load.waits_long
            and step.communication_ms < LONG_WAIT_SHARE * step.total_ms
        )

    def _judge(self, load: Workload) -> Finding | None:
        subject = load.gpu_name
        if math.isnan(memory := load.gpu_memory_percent):
            raise NoData("the driver does not tell how full the GPU's memory is")
        if not self._has_room(load):
            return None
        # At worst, memory and the time of the kernels both grow in proportion to the batch.
        most = min(_SAFE_MEMORY_PERCENT / max(memory, 1), 100 / max(mean(load.gpu_percent), 1))
        factor = 2 ** max(round(math.log2(most) - 0.4), 1)
        return self.finding(
            "info",
            load.pace.last_step,
            subject,
            message=f"{idleness.gpu_load(load)} and {memory:.0f}% full, and waits for little but its next kernel."
            f"{self._operators.blamed(load)} A batch {factor} times as large could give up to {min(factor, most):.1f} "
            "times the samples a second.",
            fix="Raise the batch size, and tune the learning rate to it. Or use a smaller GPU.",
            **load.facts(),
            gpu_memory_percent=memory,
            factor=factor,
        )
