"""One run of a case that needs the real thing: a script under `stepscope run`, with the machine to itself."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from stepscope.format.exit_codes import STOPPED
from stepscope.rules.engine import diagnose
from stepscope.store.reader import Store
from zoo import measures
from zoo.processes import run_alone
from zoo.trial import Result, own_faults

TIME_LIMIT = 150  # Seconds, for a run that takes 10 to 45 on an idle machine.


class Broken(Exception):
    """The run says nothing about stepscope's accuracy."""


def run_all(trials, root):
    """Yield each trial with its result, one at a time."""
    for trial in trials:
        try:
            yield trial, _conduct(trial, root)
        except Broken as trouble:
            yield trial, Result(trouble=str(trouble))


def _conduct(trial, root):
    job = trial.case.job
    clocks, store = _record(trial, root)
    diagnosis, steps = diagnose(store), store.frame("steps")
    disabled = [json.loads(path.read_text())["disabled"] for path in store.folder.workers.glob("*.json")]
    result = Result(diagnosis.findings, list(clocks[0]["loss"]), own_faults(diagnosis, disabled))
    if job.delays:
        result.measures = measures.of_delays(clocks, steps)
        return result
    result.measures = measures.of_cost(clocks[0], store.frame("system"))
    cause = next((finding for finding in result.findings if finding.rule in trial.case.causes), None)
    if trial.faulty and cause and job.blame:
        result.measures += measures.of_hang(trial.case, cause, clocks, _time_of_stop(store))
    if trial.faulty and cause and job.gain:
        result.measures.append(_try_advice(trial, root, cause, measures.pace_ms(clocks[0], steps)))
    return result


def _try_advice(trial, root, finding, before_ms):
    predicted, workers = finding.evidence.get("speedup"), finding.evidence.get("advised_workers")
    if predicted is None or workers is None:
        return measures.Measure("gain", "none was predicted", holds=False)
    clocks, store = _record(dataclasses.replace(trial, workers=workers), root)
    return measures.of_gain(predicted, before_ms / measures.pace_ms(clocks[0], store.frame("steps")), workers)


def _time_of_stop(store):
    request = store.folder.path / "control" / "stop.json"
    return json.loads(request.read_text())["time"] if request.exists() else None


def _record(trial, root):
    """Run the script. Returns each rank's own record of its steps, and the run."""
    folder = trial.folder(root)
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "SLURM_PROCID")}
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment.update(PYTHONPATH=os.pathsep.join(paths), GLOO_SOCKET_IFNAME="lo")
    with (folder / "output.txt").open("w") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        exit_code = run_alone(_command(trial), TIME_LIMIT, cwd=folder, env=environment, **streams)
    if exit_code is None:
        raise Broken(f"ran for over {TIME_LIMIT} s")
    if exit_code not in (0, STOPPED):
        raise Broken(f"exit code {exit_code}: {_last_error(folder / 'output.txt')}")
    logs = [folder / f"rank-{rank}.jsonl" for rank in range(trial.case.ranks)]
    if not all(log.exists() and log.stat().st_size for log in logs):
        raise Broken("was stopped before its first step")
    return [pd.DataFrame(map(json.loads, log.read_text().splitlines())) for log in logs], Store(folder / "run")


def _command(trial):
    case = trial.case
    command = [sys.executable, "-m", "stepscope", "run", "--out", "run"]
    if case.job.stall_timeout:
        command += ["--stall-timeout", str(case.job.stall_timeout)]
    if case.job.blame:
        command += ["--stop-on", "stalled_training"]
    if case.ranks > 1:
        command += ["--", sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={case.ranks}"]
    options = {} if trial.workers is None else {"workers": trial.workers}
    return [*command, "-m", "zoo.script", json.dumps([case.name, trial.faulty, trial.seed, options])]


def _last_error(output):
    lines = output.read_text(errors="replace").strip().splitlines() or ["no output"]
    return next((line for line in reversed(lines) if "Error" in line), lines[-1]).strip()
