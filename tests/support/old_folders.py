"""The folders that smdebug wrote, and damage to them. `python -m support.old_folders SECONDS` fuzzes their reader."""

import json
import random
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import stepscope
from stepscope.compat.smdebug.exceptions import SMDebugError
from stepscope.compat.smdebug.trials import create_trial
from stepscope.rules.engine import diagnose
from stepscope.store.reader import Store
from stepscope.views.overview import Overview
from stepscope.views.report import write_report
from stepscope.views.summary import summary

DATA = Path(__file__).parents[1] / "compat/data"
CASES = sorted(path.name for path in DATA.iterdir())

_ODD = [
    None,
    -1,
    0,
    1,
    2**70,
    2**52,
    1.5,
    True,
    "",
    "EVAL",
    "(",
    "\ud800",
    "../x",
    "scalar/x",
    [],
    [[]],
    [0],
    [2**52] * 3,
    {},
]


def _spoil_json(value, chance):
    if chance.random() < 0.15 or not value or not isinstance(value, (dict, list)):
        return chance.choice(_ODD)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del value[key]
    else:
        value[key] = _spoil_json(value[key], chance)
    return value


def damage(folder, chance):
    """Spoil one file in one of the ways that disks, copies and people do. Returns its path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    path, how = chance.choice(files), chance.randrange(9)
    data = bytearray(path.read_bytes())
    place = chance.randrange(len(data))
    if how == 0:
        path.unlink()
        if chance.random() < 0.3:
            path.mkdir()
        return path
    if how == 1:
        del data[place:]
    elif how == 2:
        data[place:place] = chance.randbytes(chance.randint(1, 20))
    elif how == 3:
        data[place : place + 64] = chance.choice([b"\0", b"\xff"]) * 64
    elif how == 4:
        data = chance.choice(files).read_bytes()
    elif how > 6 or not data.startswith(b'{"'):
        for _ in range(chance.choice([1, 1, 5, 50])):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 0x7F, 0x80, 0xFF, chance.randrange(256)])
    else:
        try:
            data = json.dumps(_spoil_json(json.loads(data), chance)).encode()
        except ValueError:
            data = b"[" * 100_000
    path.write_bytes(data)
    return path


def values_of(trial):
    """All that a trial lists. Whatever it lists, it must give."""
    found = {}
    for name in trial.tensor_names():
        tensor = trial.tensor(name)
        for step in tensor.steps(show_incomplete_steps=True):
            for worker in tensor.workers(step):
                parts = {**tensor.reduction_values(step, worker=worker)}
                try:
                    parts["value"] = tensor.value(step, worker=worker)
                except SMDebugError:
                    parts["shape"] = () if parts else tensor.shape(step, worker=worker)
                found[name, step, worker] = {part: np.asarray(value).tobytes() for part, value in parts.items()}
    return found


def read_everything(folder, *, report):
    """Returns the trial's values, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trial = create_trial(folder)
        found = values_of(trial)
        for name in trial.collections():
            trial.tensor_names(collection=name)
        for mode in trial.modes():
            trial.wait_for_steps(trial.steps(mode), mode)
        run = stepscope.open(folder)
        run.steps(), run.stats()
        for row in run.tensors().tail(2).itertuples():
            run.tensor(
                row.name, row.step, kind=row.kind, mode=row.mode, model=row.model, call=row.call, worker=row.worker
            )
        if report:
            overview = Overview(store := Store(folder), diagnose(store))
            assert overview.diagnosis.failed == [], overview.diagnosis.reasons
            summary(overview, 80)
            write_report(overview, folder.parent / "report.html")
    return found, [warning for warning in caught if warning.category is UserWarning]


def _fuzz(seconds, seed):
    deadline, failures, first = time.monotonic() + seconds, 0, seed
    while time.monotonic() < deadline:
        chance = random.Random(seed)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(shutil.copytree(DATA / chance.choice(CASES) / "run", f"{scratch}/run"))
            for _ in range(chance.choice([1, 1, 3, 8])):
                damage(folder, chance)
            started = time.process_time()
            try:
                read_everything(folder, report=seed % 10 == 0)
                assert time.process_time() - started < 20, "it nearly hung"
            except Exception as error:
                failures += 1
                print(f"seed {seed}: {error!r:.300}", flush=True)
        seed += 1
    print(f"{seed - first:,} damaged folders, {failures} failures")
    return failures


if __name__ == "__main__":
    sys.exit(bool(_fuzz(float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)))
