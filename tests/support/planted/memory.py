"""Simulated jobs whose memory takes a given course, with the censuses that the probe would take of it."""

import heapq
import math

from stepscope.format.rows import SystemRow
from support.planted.machine import START, gpu_uuid
from support.rows import event, step

__all__ = ["gpu_memory_increase", "growing_job", "memory_leak", "out_of_memory"]

BASE = 1e9
STEP_SECONDS = 0.25


def growing_job(
    grown,
    *,
    seconds=30.0,
    memory="host",
    limit=64e9,
    holder=None,
    verdict=None,
    objects=None,
    epoch_steps=None,
    persistent=True,
    mapped=False,
    passing=0.0,
    others=0.0,
    ending=None,
    listing_seconds=0.5,
):
    """`grown` gives the bytes that `memory` (host, workers, shared or device) has gained after so many seconds.

    `holder` has the facts of the variable that holds them, and `verdict` is the probe's on its graphs. `objects` is
    the bytes of the dataset's Python objects. `mapped` makes the growth page cache. `passing` is what a step needs on
    the device for a moment. `ending` is "error", "killed", "kill -9", "worker killed" or "stranger killed".
    """
    device, count = "cuda:0" if memory == "device" else "cpu", round(seconds / STEP_SECONDS)
    facts = {"intra_op": 4, "inter_op": 4, "cores": 8, "local_ranks": 1, "device": device}
    own = [event("threads", 0, device[:4], None, gpu_uuid=gpu_uuid(0)[4:] if memory == "device" else None, **facts)]
    if epoch_steps:
        loader = {"batch_size": 10, "num_workers": 2, "persistent_workers": persistent, "cores": 8}
        own.append(event("loader", 0, "Photos", "train.py:7", samples=10 * epoch_steps, **loader))
    if objects:
        own.append(event("dataset_objects", 0, "Photos.paths", "train.py:7", objects=5e6, bytes=objects, num_workers=2))
    own = [row._replace(time=START) for row in own]

    def census(reason, number):
        gained = grown(number * STEP_SECONDS)
        size = gained if memory != "workers" and not mapped else 0
        kind = "graphs" if verdict else "tensors"
        devices = {"cpu": {"used": BASE, "kinds": {}}}
        devices[device] = {"used": BASE + (0 if memory == "shared" else size), "kinds": {"parameters": 2e8}}
        if memory == "device":
            devices[device] |= {"total": limit, **dict.fromkeys(("peak", "reserved"), BASE + size + passing)}
        holders = []
        if holder is not None:
            devices[device]["kinds"][kind] = size
            graphs = {"graphs": number, "saved": size, "since": 0, "steps": number, "passes": number} if verdict else {}
            holders = [
                {"name": "kept", "where": "train.py:12", "bytes": {device: size}, "items": number, **graphs, **holder}
            ]
        return event("memory", number, reason, None, devices=devices, holders=holders, complete=True), holders

    for number in range(count):
        now = number * STEP_SECONDS
        size = BASE + (0 if memory == "workers" else grown(now))
        rows = [step(number, 1 / (number + 1), memory_bytes=size, duration_ms=1e3 * STEP_SECONDS, forward_ms=243.0)]
        if number and number % (count // 5 - 1) == 0:
            taken, holders = census("growth", number)
            rows.append(taken)
            if verdict and number == 2 * (count // 5 - 1):
                rows.append(event("kept_graphs", number, "kept", verdict=verdict, **holders[0]))
        own += [row._replace(time=START + now) for row in rows]
    if ending == "error":
        kind = "host" if memory == "workers" else memory
        message = "killed by signal: Bus error" if memory == "shared" else "out of memory"
        error = event("out_of_memory", count, kind, "train.py:10", message=message, requested=2e7, phase="forward")
        own += [row._replace(time=START + seconds) for row in (error, census("out_of_memory", count)[0])]

    samples = []
    for number in range(round(2 * seconds) + 2):
        now = number / 2
        gained = {memory: 0 if mapped else grown(now)}
        host, workers, shared = (gained.get(kind, 0.0) for kind in ("host", "workers", "shared"))
        killed = ending in ("killed", "worker killed", "stranger killed")
        killed = killed and now >= (seconds if ending == "killed" else seconds / 2)
        row = SystemRow(
            START + now, "node1", memory_used_bytes=BASE + host + workers + shared + others * (memory != "device"),
            memory_limit_bytes=limit if memory in ("host", "workers") else 64e9, shared_memory_used_bytes=shared,
            shared_memory_limit_bytes=limit if memory == "shared" else 32e9, oom_kills=int(killed),
        )  # fmt: skip
        alive = 2 if killed and ending == "worker killed" else 3
        if now < seconds:
            row = row._replace(
                job_threads=4 * alive, child_resident_bytes=2 * BASE + grown(now) * (memory == "workers")
            )
        if now < seconds and not math.fmod(now, listing_seconds):
            sizes = [BASE + host, 2e7 + workers / 2, 2e7 + workers / 2][:alive]
            row = row._replace(
                job_memory_bytes=sum(sizes), process_pid=[100, 101, 102][:alive], process_memory_bytes=sizes,
                process_name=["main", "main/child", "main/child"][:alive], process_private_bytes=sizes,
            )  # fmt: skip
        if memory == "device":
            job = BASE + gained["device"] + passing
            row = row._replace(
                gpu_index=[0], gpu_uuid=[gpu_uuid(0)], gpu_memory_total_bytes=[limit], gpu_job_memory_bytes=[job],
                gpu_memory_used_bytes=[job + others],
            )  # fmt: skip
        samples.append(row)
    return list(heapq.merge(own, samples, key=lambda row: row.time))


def memory_leak(rate=8e6, **changes):
    """The losses of a validation, kept in a list with their graphs."""
    return growing_job(lambda seconds: rate * seconds, **{"holder": {}, "verdict": "unused", **changes})


def gpu_memory_increase(rate=4e7, **changes):
    return memory_leak(rate, **{"memory": "device", "limit": 16e9, **changes})


def out_of_memory(**changes):
    """A batch that is too large for the device."""
    return growing_job(lambda seconds: 0.0, **{"memory": "device", "limit": 1.1e9, "ending": "error", **changes})
