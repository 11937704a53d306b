"""One run of one case: recorded and diagnosed in a forked process, which spares it the imports."""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import statistics
import sys
import time
import traceback
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist

from stepscope.format.layout import Manifest, create_run
from stepscope.format.settings import Settings
from stepscope.probe.session import Session
from stepscope.rules.engine import diagnose
from stepscope.store.reader import Store
from zoo.case import Case
from zoo.parts import datasets

TIME_LIMIT = 120  # Seconds, for a run that takes about one on an idle machine.

# What a run would otherwise import for itself.
_PRELOADED = ("torch._dynamo", "pyarrow.dataset", "stepscope.probe.torch.patches", "stepscope.run")
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Trial:
    case: Case
    faulty: bool
    seed: int
    workers: int | None = None  # Loader workers, where a finding's advice is tried.

    @property
    def name(self):
        twin = " (twin)" if self.case.causes and not self.faulty else ""
        advice = "" if self.workers is None else f" with {self.workers} workers"
        return f"{self.case.name}{twin}{advice} seed {self.seed}"

    def folder(self, root):
        return root / "-".join(self.name.replace("/", " ").replace("(twin)", "twin").split())


@dataclass
class Result:
    findings: list = field(default_factory=list)
    curve: list = field(default_factory=list)
    trouble: str | None = None  # Why the run says nothing about the rules' accuracy.
    measures: list = field(default_factory=list)  # Of a job.

    @property
    def ends(self):
        """The curve's level at its start and at its end."""
        start, end = (max(1, len(self.curve) // share) for share in (20, 5))
        return statistics.fmean(self.curve[: min(start, 3)]), statistics.fmean(self.curve[-end:])


def run_all(trials, root, jobs):
    """Yield each trial with its result, as they finish."""
    for module in _PRELOADED:
        importlib.import_module(module)
    datasets.raw_digits()
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.
    gc.freeze()  # Or a collection in a child would copy most of the memory that it shares.
    waiting, running = list(reversed(trials)), {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                trial = waiting.pop()
                trial.folder(root).mkdir()
                process = _FORK.Process(target=_conduct, args=(trial, trial.folder(root)))
                process.start()
                running[process] = trial, time.monotonic() + TIME_LIMIT
            multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
            for process, (trial, deadline) in list(running.items()):
                overdue = process.is_alive()
                if not overdue or time.monotonic() > deadline:
                    del running[process]
                    _end(process)
                    yield trial, _collect(trial.folder(root), process.exitcode, overdue)
    finally:
        for process in running:
            _end(process)


def _end(process):
    """End a trial's process, with its ranks and loader workers."""
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        process.kill()  # It is gone, or has not made its group yet.
    process.join()


def _collect(folder, exit_code, overdue):
    if overdue:
        return Result(trouble=f"ran for over {TIME_LIMIT} s")
    if (folder / "crash.txt").exists():
        return Result(trouble=f"crashed: {(folder / 'crash.txt').read_text().strip().splitlines()[-1]}")
    if exit_code:
        return Result(trouble=f"crashed with exit code {exit_code}")
    return pickle.loads((folder / "result.pickle").read_bytes())


def _conduct(trial, folder):
    os.setpgid(0, 0)
    os.chdir(folder)
    with open("output.txt", "w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    for name in ("RANK", "SLURM_PROCID"):
        os.environ.pop(name, None)
    manifest = Manifest.new(trial.case.program.__name__, ["python", "-m", "zoo"], Settings())
    run = create_run("run", manifest)
    if trial.case.ranks == 1:
        _record(trial, folder, run, manifest, 0)
    else:
        _record_ranks(trial, folder, run, manifest)
    curves, disabled = zip(
        *(pickle.loads((folder / f"rank-{rank}.pickle").read_bytes()) for rank in range(trial.case.ranks)), strict=True
    )
    # This is what `stepscope.open(path).findings` does, and it also tells which rules failed.
    diagnosis = diagnose(Store(run.path))
    result = Result(diagnosis.findings, curves[0], own_faults(diagnosis, disabled))
    (folder / "result.pickle").write_bytes(pickle.dumps(result))


def own_faults(diagnosis, disabled):
    """What failed in stepscope itself, or None. `disabled` holds each process's disabled features."""
    troubles = {f"stepscope disabled {feature} ({why})" for part in disabled for feature, why in part.items()}
    troubles.update(
        f"rule {rule} failed ({diagnosis.reasons.get(rule)})"
        for rule, outcome in diagnosis.rules.items()
        if outcome == "failed"
    )
    return "; ".join(sorted(troubles)) or None


def _record_ranks(trial, folder, run, manifest):
    ranks = [_FORK.Process(target=_record, args=(trial, folder, run, manifest, r)) for r in range(trial.case.ranks)]
    for process in ranks:
        process.start()
    while ranks:
        ended = multiprocessing.connection.wait([process.sentinel for process in ranks])
        for process in [process for process in ranks if process.sentinel in ended]:
            process.join()
            ranks.remove(process)
            if process.exitcode:
                os._exit(1)  # The other ranks may wait for ever, so leave them to `_end`.


def _record(trial, folder, run, manifest, rank):
    ranks = trial.case.ranks
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    session = Session(run, manifest, 0)
    session.begin()
    try:
        if ranks > 1:
            dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(trial.seed)
        curve = trial.case.run(trial.faulty)
        if ranks > 1:
            dist.barrier()
    except Exception:
        with (folder / "crash.txt").open("a") as crash:
            traceback.print_exc(file=crash)
        raise
    finally:
        session.end()
    (folder / f"rank-{rank}.pickle").write_bytes(pickle.dumps((curve, session.faults.disabled)))
