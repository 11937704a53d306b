from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from stepscope.rules.finding import Finding
from stepscope.rules.machines import mean, percentile
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.rules.workload import LEAST_SECONDS, Workload, Workloads
from stepscope.store.tables import Tables

_LEAST_MEASURED_SECONDS = 2.0
_THREADS_BESIDE_A_GPU = 4  # The script's, autograd's, the one that pins memory, and a collective's.


@dataclass
class ThreadOversubscription(Rule):
    """The job computes with far more threads than it has cores.

    **Harm.** Each operator waits for its slowest thread, and that one waits for a core. Steps can take several times
    as long. It is common in containers, where a framework sizes its pool to the host and not to the quota.

    **Fix.** Call `torch.set_num_threads`, or set `OMP_NUM_THREADS`, so that the threads of all ranks on a machine
    add up to its cores.

    **What can fool it.** It compares the job's own settings with its affinity and quota, so other programs' load
    plays no part. A large pool that has no work, as is usual beside a GPU, is left alone. Pools of other libraries,
    and separate runs that share the cores, are not seen.
    """

    explains = ("cpu_bottleneck", "low_gpu_utilization", "batch_size", "dataloader", "step_outlier", "load_balancing")

    threshold: float = parameter(2.0, "threads for each core that the job may use", least=1)

    def __post_init__(self) -> None:
        self._workloads = Workloads()

    def observe(self, new: Tables) -> None:
        self._workloads.observe(new)

    def findings(self) -> list[Finding]:
        return self._workloads.judge(self._judge)

    def _judge(self, load: Workload) -> Finding | None:
        threads, samples = load.setting("intra_op"), load.throughout
        # Ranks may be pinned to cores of their own, so the worker's cores are not divided among them. The job's are.
        own_cores, job_cores = load.setting("cores") or math.inf, percentile(samples.cpu_limit, 50)
        if load.threads is None or not threads or math.isnan(job_cores):
            raise NoData("it needs the size of the framework's thread pool, and the job's cores")
        fair = max(min(own_cores, job_cores / load.ranks), 1)
        if threads < self.threshold * fair or threads <= math.ceil(fair):
            return None
        runnable = percentile(samples.runnable_threads, 50)
        if not _pool_works(load, runnable, fair):
            return None
        shared = load.ranks > 1 and job_cores / load.ranks <= own_cores
        cores = job_cores if shared else min(own_cores, job_cores)
        message = f"Each of {load.ranks} ranks computes" if shared else "The worker computes"
        message += f" with {threads} threads, but {'together they' if shared else 'it'} may use only {cores:.3g} "
        message += "core." if cores == 1 else "cores."
        measured: dict[str, Any] = {}
        if runnable >= 1.5 * fair:
            message += f" On average, {runnable:.3g} {'in one rank' if shared else 'of them'} want a core at once."
            measured["runnable_threads"] = runnable
        if (throttled := mean(samples.cpu_throttled_percent)) >= 10:
            message += f" The CPU quota runs out in {throttled:.0f}% of the kernel's periods."
            measured["throttled_percent"] = throttled
        return self.finding(
            "warning",
            load.threads.step,
            "threads",
            message=message,
            fix=f"Call torch.set_num_threads({int(fair)}), or set OMP_NUM_THREADS={int(fair)} for the job.",
            worker=load.worker[0],
            attempt=load.worker[1],
            threads=threads,
            local_ranks=load.ranks,
            cores=float(cores),
            **measured,
        )


def _pool_works(load: Workload, runnable: float, fair: float) -> bool:
    """Other programs make threads wait for longer, but cannot wake those that have no work."""
    seconds = load.pace.ended - load.pace.began
    if seconds < (needed := LEAST_SECONDS if math.isnan(runnable) else _LEAST_MEASURED_SECONDS):
        raise NoData(f"it needs {needed:g} seconds of training")
    if load.device_type == "cpu":
        # Even a tiny model's operators use the pool, so only a measurement speaks against that.
        return not runnable < 1.5
    if math.isnan(runnable):
        raise NoData("the kernel has not told how many of the job's threads want a core")
    return runnable > max(1.5 * fair, _THREADS_BESIDE_A_GPU)
