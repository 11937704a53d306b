"""A made-up run for the analysis API: 40 steps of 100 ms, an evaluation after the 20th, and every kind of window."""

import cProfile
import json
import socket

from stepscope.format import journal
from stepscope.format.layout import Manifest, create_run
from stepscope.format.processes import ProcessRecord
from stepscope.format.rows import SystemRow
from stepscope.format.settings import Settings
from support import profiles
from support.planted.machine import START
from support.rows import by_table, event, span, step

HOST = socket.gethostname()
LOOP = START + 1.0
EVALUATION_SECONDS = 0.5


def us(seconds):
    return round(seconds * 1e6)


def begin_of(number):
    return LOOP + number / 10 + EVALUATION_SECONDS * (number >= 20)


def steps(numbers=range(40)):
    """5 ms of other things, 40 of data, 20 forward, 30 backward and 5 of optimizer."""
    rows = profiles.timed_steps(LOOP, max(numbers) + 1)
    return [rows[number]._replace(time=begin_of(number) + 0.1) for number in numbers]


def evaluation():
    phases = {"duration_ms": 250.0, "data_ms": 50.0, "forward_ms": 190.0, "backward_ms": 0.0, "optimizer_ms": 0.0}
    return [step(n, mode="eval", train_step=20, time=begin_of(19) + 0.1 + (n + 1) / 4, **phases) for n in range(2)]


def loading():
    """Steps 0 to 4. The first makes an iterator with two workers. The third's batch is ready, and the last's late."""
    settings = {"samples": 1280, "num_workers": 2, "pin_memory": True}
    rows = [event("loader", 0, "Photos", **settings), span("phase", "data", 0, 3.0, time=LOOP + 0.001, window=2)]
    for number in range(2):
        own = {"window": 2, "lane": f"loader {number}"}
        rows.append(span("worker_start", "Photos", 0, 9.0, time=LOOP + 0.0009, **own))
        rows.append(span("fetch", "Photos", 0, 100.0 * (number + 1), time=LOOP + 0.011, **own))
    for number, ms in enumerate([10.0, 10.0, 0.1, 10.0, 40.0]):
        at = begin_of(number) + 0.005
        rows.append(span("phase", "data", number, ms, time=at, window=2))
        rows += [span("queue_wait", "Photos", number, ms - 1, time=at + 0.0005, window=2)] * (ms > 1)
        rows.append(span("phase", "forward", number, 20.0, time=at + 0.041, window=2))
    return [*rows, window("dataloader", 2, 0, 5)]


def window(kind, number, first, count, **data):
    usual = {"first_step": first, "steps": count, "start": begin_of(first), "end": begin_of(first + count)}
    return event("window", first + count, kind, None, window=number, **{**usual, **data})


def python_window(number, first, count, file, part=None, profiler="cprofile"):
    told = event("python_profile", first + count, profiler, window=number, timer="total", part=part, functions=[])
    return [told, window("python", number, first, count, files=[f"profiles/{file}"])]


def augment():
    pass


def record(path):
    node = "autograd::engine::evaluate_function: AddmmBackward0"
    rows = [*steps(), *evaluation(), *loading(), *profiles.system(START + 0.25, 12, host=HOST)]
    for number in profiles.WINDOW_STEPS:
        at = begin_of(number)
        rows += [*profiles.operators(number, at), *profiles.all_reduces(number, at, 0.0)]
        rows.append(span("operator", node, number, 12.0, time=at + 0.059, module="Net.fc"))
        rows.append(span("kernel", "gemm", number, 2.0, time=at + 0.05, lane="device 1 stream 7"))
    windows = {"start": (3, 0, 0), "a": (4, 12, 3), "b": (5, 30, 1), "end": (6, 40, 0)}
    for name, place in windows.items():
        rows += python_window(*place, f"{name}.pstats", name if name in ("start", "end") else None)
    folder = profiles.launched(path, START, 6, rows)
    folder.profiles.mkdir()
    for calls, name in enumerate(windows, 1):
        with cProfile.Profile() as profiler:
            for _ in range(calls):
                augment()
        profiler.dump_stats(folder.profiles / f"{name}.pstats")
    return folder


def set_pids(folder, **pids):
    """Made-up workers are all this process."""
    for worker, pid in pids.items():
        file = folder.workers / f"{worker}.0.json"
        file.write_text(json.dumps({**json.loads(file.read_text()), "pid": pid}))


class Growing:
    """A run that is being written."""

    def __init__(self, path):
        self.folder = create_run(path, Manifest.new("train.py", ["train.py"], Settings()))
        self.launcher = ProcessRecord("launcher", "launcher", started=START)
        self.launcher.claim(self.folder)
        ProcessRecord("worker", "main", ended=START).claim(self.folder)

    def add(self, rows):
        with (self.folder.live / f"{journal.segment_name('main', 0, 0)}{journal.SUFFIX}").open("ab") as file:
            file.write(journal.encode_frame("main", 0, by_table(rows)))

    def end(self):
        self.launcher.ended, self.launcher.exit_code = START + 10, 0
        self.launcher.save(self.folder)


def cpu_only(times, percent=50.0):
    return [SystemRow(START + time, HOST, percent, [percent, percent], memory_used_bytes=1e9) for time in times]
