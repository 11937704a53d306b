"""Memory that grows without end, and memory that levels off. No job takes more than about 1.5 GB."""

import collections
import functools
import itertools
import random
import time

import numpy as np
import torch
from torch.utils.data import DataLoader

from zoo.case import Job, fault, lookalike
from zoo.parts.tasks import descend, wide_mlp


def paced(steps, seconds=0.025):
    """Growth is judged over time, so a fast machine must not get through the job in a few seconds."""
    due = time.monotonic()
    for loss in steps:
        yield loss
        due = max(due + seconds, time.monotonic())
        time.sleep(max(due - time.monotonic(), 0))


@fault("40", "memory_leak", on=[wide_mlp], job=Job(short=True))
def validation_losses_keep_their_graphs(task, faulty):
    history = []
    for step, loss in enumerate(paced(task.steps(700)), 1):
        yield loss
        if step % 20 == 0:
            task.model.eval()
            inputs, targets = (part[:2048] for part in task.held_out)
            with torch.set_grad_enabled(faulty):
                history.append(task.loss(task.model(inputs), targets))
            task.model.train()


@fault("40", "memory_leak", on=[wide_mlp], job=Job())
def running_metric_keeps_its_graphs(task, faulty):
    optimizer, energy = task.adam(), 0
    for inputs, targets in task.batches(1200):
        features = task.model.body(inputs)
        energy += (features if faulty else features.detach()).square().mean()
        yield descend(optimizer, task.loss(task.model.head(features), targets))


@fault("40", "memory_leak", on=[wide_mlp], job=Job())
def hook_collects_activations(task, faulty):
    seen = [] if faulty else collections.deque(maxlen=10)
    for layer in task.model.body[1::2]:
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    return task.steps(900)


class Listed:
    """Samples with the names of their files. A worker copies each page that holds a Python object which it reads."""

    def __init__(self, rows, as_objects):
        self.rows = rows
        names = (f"/datasets/pictures/train/{index:09}.jpg" for index in range(4_000_000))
        self.files = list(names) if as_objects else np.fromiter(names, "S38")

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.rows[int(self.files[index][-13:-4]) % len(self.rows)]


@fault("41", "memory_leak", on=[wide_mlp], job=Job())
def workers_copy_a_list_of_objects(task, faulty):
    loader = DataLoader(Listed(task.dataset, as_objects=faulty), 128, shuffle=True, num_workers=4)
    return task.steps(itertools.islice(loader, 900))


class Cached:
    """Keeps what it has decoded, for so many samples or without a limit."""

    def __init__(self, rows, size, limit):
        self.rows = rows
        self.decode = functools.lru_cache(limit)(lambda index: np.ones(size, np.uint8))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.decode(index)
        return self.rows[index]


@fault("41", "memory_leak", on=[wide_mlp], job=Job(short=True))
def each_worker_caches_every_sample(task, faulty):
    loader = DataLoader(Cached(task.dataset, 12_000, None if faulty else 256), 64, shuffle=True, num_workers=2)
    return paced(task.steps(itertools.islice(loader, 800)))


@lookalike("H23", on=[wide_mlp], job=Job(short=True))
def replay_buffer_reaches_its_capacity(task):
    frames = np.empty((240, 1_250_000), np.uint8)  # Its pages become real as they are written.
    for step, loss in enumerate(task.steps(720)):
        frames[step % len(frames)] = step % 256
        yield loss


@lookalike("H23", on=[wide_mlp], job=Job())
def cache_holds_the_dataset_after_one_epoch(task):
    task.training = tuple(part[:19_200] for part in task.training)
    loader = DataLoader(Cached(task.dataset, 20_000, None), 64, shuffle=True)
    return task.steps(batch for _ in range(4) for batch in loader)


@lookalike("H23", on=[wide_mlp], job=Job())
def allocator_meets_ever_larger_batches(task):
    inputs, targets = task.training
    sizes = (min(int(random.lognormvariate(5, 0.7)) + 16, 2048) for _ in range(700))
    return task.steps((inputs[rows], targets[rows]) for rows in (torch.randint(len(inputs), (n,)) for n in sizes))
