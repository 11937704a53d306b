"""Made-up rows of a run that was profiled in every way."""

from stepscope.format.layout import Manifest, create_run
from stepscope.format.processes import ProcessRecord
from stepscope.format.rows import SystemRow
from stepscope.format.settings import Settings
from support.planted.machine import START, simulated_job
from support.rows import add_worker, event, span, stack, step

STEPS = 40
STEP_SECONDS = 0.1
WINDOW_STEPS = (10, 11)
GB = 1e9


def window(kind, number, start=0.0, **data):
    usual = {"reason": "setting", "request": None, "first_step": 10, "steps": 2, "outcome": "done", "files": []}
    return event("window", 12, kind, None, window=number, start=start, end=start + 0.2, **{**usual, **data})


def timed_steps(start, count=STEPS, data_ms=40.0, **columns):
    """Steps of 100 ms and 32 samples, one after the other."""
    phases = {"data_ms": data_ms, "forward_ms": 20.0, "backward_ms": 30.0, "optimizer_ms": 5.0, "other_ms": 5.0}
    usual = {"duration_ms": 100.0, "communication_ms": 40.0 - data_ms, "samples": 32, **phases, **columns}
    return [step(n, 2 - n / count, time=start + (n + 1) * STEP_SECONDS, **usual) for n in range(count)]


def operators(number, at, name="aten::addmm"):
    """One step of window 0: 6 ms forward and 9 ms backward in `Net.fc`, and 5 ms in no layer."""
    fc = {"module": "Net.fc", "shapes": "[[32, 8], [], [8]]"}
    return [
        span("phase", "forward", number, 20.0, time=at + 0.04),
        span("module", "Net.fc", number, 8.0, time=at + 0.041),
        span("operator", "aten::linear", number, 6.0, time=at + 0.042, self_ms=1.0, phase="forward", **fc),
        span("operator", name, number, 5.0, time=at + 0.043, self_ms=5.0, phase="forward", bytes=4000, **fc),
        span("operator", name, number, 9.0, time=at + 0.06, self_ms=9.0, phase="backward", bytes=-4000, **fc),
        span("operator", "aten::add_", number, 5.0, time=at + 0.09, self_ms=5.0, phase="optimizer"),
    ]


def fetches(number, at):
    worker = {"window": 2, "lane": f"loader {number % 2}"}
    return [
        span("fetch", "Photos", number, 80.0, time=at - 0.04, cpu_ms=20.0, **worker),
        span("collate", "Photos", number, 2.0, time=at + 0.038, **worker),
        span("queue_wait", "Photos", number, 40.0, time=at, window=2),
        stack("decode", "data.py:31", 80.0, number, "data", **worker),
    ]


def all_reduces(number, at, wait_ms):
    """Two buckets, of which the second begins before the first has ended."""
    usual = {"window": 3, "lane": "collectives", "bytes": 2_000_000, "wait_ms": wait_ms / 2, "overlap_ms": 5.0}
    return [span("collective", "all_reduce", number, 20.0, time=at + late, **usual) for late in (0.06, 0.07)]


def profiled(start, wait_ms=0.0, request=None):
    functions = [
        {"function": "augment", "where": "train.py:12", "calls": 64, "self_ms": 50.0, "total_ms": 70.0},
        {"function": "<built-in sleep>", "where": None, "calls": 2, "self_ms": 20.0, "total_ms": 20.0},
    ]
    settings = {"samples": 1280, "batch_size": 32, "num_workers": 2, "cores": 8, "pin_memory": False}
    rows = [
        *timed_steps(start, data_ms=40.0 - wait_ms),
        event("loader", 0, "Photos", persistent_workers=False, prefetch_factor=2, **settings),
        event("python_profile", 12, "cprofile", window=1, timer="total", part=None, functions=functions),
        span("worker_start", "Photos", 10, 300.0, time=start + 0.6, window=2, lane="loader 0"),
        span("gc", "generation 2", 20, 30.0, time=start + 2.01, window=None),
        *(stack("forward", "model.py:7", 400.0, number, "forward") for number in range(2, STEPS, 4)),
    ]
    for number in WINDOW_STEPS:
        at = start + number * STEP_SECONDS
        rows += [*operators(number, at), *fetches(number, at), *all_reduces(number, at, wait_ms)]
        rows.append(stack("augment", "train.py:12", 100.0, number, window=1))
    for number, kind in enumerate(("operators", "python", "dataloader", "collectives")):
        files = ["profiles/main.0.1.python-0.pstats"] * (kind == "python")
        rows.append(window(kind, number, start + 1.0, request=request, files=files))
    return rows


def system(start, count=12, **columns):
    """Two cores and two GPUs, of which the second is idle and gives no power figure."""
    row = SystemRow(
        0.0, "host", 50.0, [90.0, 10.0], 1.0, 2.0, 1.0, 4 * GB, 16 * GB, 2 * GB, 1e6, 2e6, 50 * GB, 1e3, 1e3,
        [0, 1], [80.0, 0.0], [8 * GB, 0.0], [16 * GB, 16 * GB], [8 * GB, 0.0], [200.0, float("nan")], [300.0, 300.0],
        [70.0, 30.0], ["power cap", ""], [2.0, 0.0], 5.0, 0.1 * GB, 8 * GB, 0.0, 0, 12, 1e6, 0.0,
        [10, 11, 12], ["main", "main/child", "main/child"], [0.6, 0.2, 0.2], [GB, GB / 2, GB / 2],
    )  # fmt: skip
    return [row._replace(time=start + n / 2, **columns) for n in range(count)]


def launched(path, start, seconds, *ranks):
    """A finished run of these workers' rows, with the first one's system samples, that lasted so long."""
    folder = create_run(path, Manifest.new("train.py", ["python", "train.py"], Settings()))
    ProcessRecord("launcher", "launcher", started=start, ended=start + seconds, exit_code=0).claim(folder)
    for number, rows in enumerate(ranks):
        own = [row for row in rows if not isinstance(row, SystemRow)]
        add_worker(folder, f"rank{number}" if len(ranks) > 1 else "main", own)
    add_worker(folder, "monitor", [row for row in ranks[0] if isinstance(row, SystemRow)], role="monitor")
    return folder


def eight_gpus(path="run"):
    """Five idle seconds, 13.2 of training and two more. Rank 3 takes 30 ms longer for its data, and the others wait."""
    usual = {"seconds": 13.2, "gpus": (90, 88, 91, 45, 89, 90, 87, 92)}
    ranks = [
        simulated_job(device=f"cuda:{n}", data_ms=1 + 30 * (n == 3), communication_ms=2 + 30 * (n != 3), **usual)
        for n in range(8)
    ]
    return launched(path, START, 20.2, *ranks)


def profiled_run(path="run"):
    """Two ranks. The second waits 30 ms a step for the first."""
    start = START + 0.5
    return launched(path, START, 5, [*profiled(start), *system(start - 0.4, 10)], profiled(start, wait_ms=30.0))
