"""Simulated jobs: their steps, with the system samples that were taken meanwhile."""

import heapq

import numpy as np

from stepscope.format.rows import SystemRow
from support.rows import event, step

__all__ = [
    "batch_size", "cpu_bottleneck", "healthy_gpu", "io_bottleneck", "low_gpu_utilization", "simulated_job",
    "starved_gpu", "thread_oversubscription", "throttled_gpu", "unbalanced_gpus",
]  # fmt: skip

START = 1.8e9
GPU_BYTES = 80e9


def gpu_uuid(index):
    return f"GPU-{index:08x}-0000-4000-8000-000000000000"


def simulated_job(
    *,
    seconds=30.0,
    data_ms=1.0,
    compute_ms=95.0,
    other_ms=4.0,
    communication_ms=0.0,
    gpus=(95.0,),
    gpu_memory=0.8,
    device="cuda:0",
    num_workers=4,
    pause=None,
    compiling=(),
    interval=0.5,
    start=START,
    threads=None,
    **system,
):
    """The rows of one worker and its monitor, in the order of time. Training begins after five idle seconds.

    `gpus` has each one's utilization while it trains, and `gpu_memory` the share in use of all or of each.
    `num_workers=None` is a loop without a DataLoader. `pause` is a kind ("eval", "checkpoint" or "profiled"), after
    how many steps it comes and its seconds: the GPUs are idle meanwhile, and also for the seconds that
    `compiling` adds to the first forward passes. `threads` changes that event, and other keywords are columns of the
    system rows.
    """
    noise, duration_ms = np.random.default_rng(0), data_ms + compute_ms + other_ms + communication_ms
    facts = {"intra_op": 4, "inter_op": 8, "cores": 8, "local_ranks": 1, "device": device, "gpu_uuid": None}
    if device.startswith("cuda:"):
        facts["gpu_uuid"] = gpu_uuid(int(device[5:]))
    own = [event("threads", 0, device.partition(":")[0], None, **{**facts, **(threads or {})})]
    if num_workers is not None:
        loader = {"samples": 50000, "batch_size": 32, "persistent_workers": True, "pin_memory": True, "cores": 8}
        own.append(event("loader", 0, "Photos", "train.py:7", num_workers=num_workers, prefetch_factor=2, **loader))
    now, idle = start + 5, [(start - 1, start + 5)]
    own = [row._replace(time=now) for row in own]
    kind, every, pause_seconds = pause or (None, np.inf, 0.0)
    for number in range(round(1e3 * seconds / duration_ms)):
        extra_ms, pausing = 0.0, number % every == every - 1
        if pausing:
            idle.append((now, now + pause_seconds))
            now += pause_seconds
            if kind == "eval":
                spent = {"duration_ms": 1e3 * pause_seconds, "other_ms": 1e3 * pause_seconds - 9}
                own.append(step(number // every, mode="eval", train_step=number, time=now, **spent))
            else:
                extra_ms = 1e3 * pause_seconds
        if compile_ms := 1e3 * sum(compiling[number : number + 1]):
            idle.append((now, now + compile_ms / 1e3))
        now += (duration_ms + compile_ms) / 1e3
        row = step(
            number, 1 / (number + 1), time=now, duration_ms=duration_ms + extra_ms + compile_ms, data_ms=data_ms,
            forward_ms=0.3 * compute_ms + compile_ms, backward_ms=0.6 * compute_ms, optimizer_ms=0.1 * compute_ms,
            communication_ms=communication_ms, other_ms=other_ms + extra_ms, samples=32,
            profiled=pausing and kind == "profiled",
        )  # fmt: skip
        own.append(row)
    idle.append((now, now + 2))
    samples = []
    for time in np.arange(start, now + 1, interval).tolist():
        # The driver's figure is that of the last second.
        training = 1 - sum(max(min(time, until) - max(time - 1, since), 0) for since, until in idle)
        busy = [round(float(np.clip(training * (percent + noise.normal(0, 2)), 0, 100)), 0) for percent in gpus]
        samples.append(_sample(time, busy, gpu_memory, num_workers or 0)._replace(**system))
    return list(heapq.merge(own, samples, key=lambda row: row.time))


def _sample(time, busy, gpu_memory, num_workers):
    row = SystemRow(
        time, "node1", cpu_percent=25.0, core_percent=[100.0, 40.0, 30.0, 30.0, 0.0, 0.0, 0.0, 0.0],
        io_wait_percent=0.0, core_io_wait_percent=[0.0] * 8, cpu_limit=8.0, job_cpu_cores=2.0,
        memory_used_bytes=12e9, memory_limit_bytes=64e9, job_memory_bytes=4e9 + 5e8 * num_workers,
        disk_read_bytes_per_s=2e7, disk_write_bytes_per_s=1e5, disk_free_bytes=5e11, disk_busy_percent=5.0,
        network_received_bytes_per_s=1e4, network_sent_bytes_per_s=1e4, shared_memory_used_bytes=2e8,
        shared_memory_limit_bytes=32e9, swap_used_bytes=0.0, oom_kills=0, job_threads=20, job_blocked_processes=0,
        job_read_bytes_per_s=2e7, job_write_bytes_per_s=1e5, process_pid=list(range(100, 101 + num_workers)),
        process_name=["main", *["main/child"] * num_workers], process_cpu_cores=[0.6, *[0.35] * num_workers],
        process_memory_bytes=[4e9, *[5e8] * num_workers], process_runnable_threads=[0.6, *[np.nan] * num_workers],
    )  # fmt: skip
    if not (count := len(busy)):
        return row
    held = (GPU_BYTES * np.broadcast_to(gpu_memory, count)).tolist()
    return row._replace(
        gpu_index=list(range(count)), gpu_uuid=[gpu_uuid(index) for index in range(count)], gpu_percent=busy,
        gpu_memory_used_bytes=held, gpu_job_memory_bytes=held, gpu_memory_total_bytes=[GPU_BYTES] * count,
        gpu_power_watts=[60 + 3 * percent for percent in busy], gpu_power_limit_watts=[400.0] * count,
        gpu_temperature_celsius=[35 + 0.4 * percent for percent in busy], gpu_clock_percent=[100.0] * count,
        gpu_throttle_reasons=[""] * count,
    )  # fmt: skip


def _job(usual, changes):
    return simulated_job(**{**usual, **changes})


def healthy_gpu(**changes):
    return simulated_job(**changes)


def starved_gpu(**changes):
    """The dataset is read on the training thread, which the GPU waits for."""
    usual = {"data_ms": 75.0, "compute_ms": 23.0, "other_ms": 2.0, "gpus": (23.0,), "gpu_memory": 0.2}
    return _job({**usual, "num_workers": 0, "job_cpu_cores": 1.0, "process_cpu_cores": [1.0]}, changes)


def unbalanced_gpus(**changes):
    """One process with its model on two GPUs, as with DataParallel."""
    return _job({"gpus": (92.0, 30.0), "gpu_memory": (0.8, 0.3)}, changes)


def throttled_gpu(reasons="thermal", clock=55.0, **changes):
    usual = {"gpu_throttle_reasons": [reasons], "gpu_clock_percent": [clock], "gpu_temperature_celsius": [89.0]}
    return _job(usual, changes)


def low_gpu_utilization(**changes):
    """The script sleeps, or waits for a server, between its steps."""
    return _job({"compute_ms": 24.0, "other_ms": 75.0, "gpus": (24.0,)}, changes)


def cpu_bottleneck(**changes):
    """The script prepares each batch itself, on one core."""
    usual = {"data_ms": 0.0, "compute_ms": 20.0, "other_ms": 80.0, "gpus": (20.0,), "num_workers": None}
    return _job({**usual, "job_cpu_cores": 1.0, "process_cpu_cores": [1.0]}, changes)


def io_bottleneck(**changes):
    """The script reads each batch itself, from a disk that can give no more."""
    usual = {
        "data_ms": 0.0, "compute_ms": 25.0, "other_ms": 75.0, "gpus": (25.0,), "num_workers": None,
        "job_cpu_cores": 0.4, "job_blocked_processes": 1, "job_read_bytes_per_s": 1.2e8,
        "disk_read_bytes_per_s": 1.2e8, "disk_busy_percent": 99.0, "io_wait_percent": 9.0,
        "core_io_wait_percent": [72.0, *[0.0] * 7],
    }  # fmt: skip
    return _job(usual, changes)


def batch_size(**changes):
    """The kernels are so short that the GPU waits for their launches."""
    return _job({"data_ms": 0.5, "compute_ms": 48.0, "other_ms": 1.5, "gpus": (25.0,), "gpu_memory": 0.05}, changes)


def thread_oversubscription(intra_op=32, cores=2, local_ranks=1, **changes):
    usual = {"device": "cpu", "gpus": (), "num_workers": None, "data_ms": 0.0, "cpu_limit": 2.0, "job_cpu_cores": 1.95}
    usual |= {"process_cpu_cores": [1.95 / local_ranks], "process_runnable_threads": [0.4 + 0.6 * intra_op]}
    return _job({**usual, "threads": {"intra_op": intra_op, "cores": cores, "local_ranks": local_ranks}}, changes)
