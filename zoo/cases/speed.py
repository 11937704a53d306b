"""Settings, ranks and pauses that waste time, and healthy jobs that are as uneven. A job has two cores."""

import contextlib
import gc
import math
import random
import time

import torch
import torch.distributed as dist
from torch import nn

from zoo.case import Job, fault, lookalike
from zoo.parts.tasks import deep_mlp, descend, wide_mlp


def for_seconds(seconds, losses):
    """For a fault that may cost twice the time on one machine, and fifty times on another. At least 40 steps."""
    deadline = None
    for step, loss in enumerate(losses, 1):
        yield loss
        deadline = deadline or time.monotonic() + seconds
        over = torch.tensor(step >= 40 and time.monotonic() > deadline)
        if dist.is_initialized():
            dist.broadcast(over, 0)
        if over:
            return


@fault("42", "thread_oversubscription", on=[wide_mlp], job=Job(short=True))
def threads_for_the_whole_host(task, faulty):
    torch.set_num_threads(32 if faulty else 2)
    return for_seconds(8, task.steps(1000))


@fault("42", "thread_oversubscription", on=[wide_mlp], ranks=2, job=Job())
def each_rank_takes_every_core(task, faulty):
    torch.set_num_threads(2 if faulty else 1)
    task.replicate()
    return for_seconds(15, task.steps(500))


@fault("43", "recompilation", on=[deep_mlp], job=Job(short=True))
def new_batch_size_at_each_step(task, faulty):
    task.model = torch.compile(task.model, backend="eager", dynamic=False)
    inputs, targets = task.training
    drawn = (torch.randint(len(inputs), (random.randint(96, 160) if faulty else 128,)) for _ in range(200))
    return task.steps((inputs[rows], targets[rows]) for rows in drawn)


class Annealed(nn.Module):
    """Noise that fades, by a count of its calls."""

    def __init__(self, in_a_buffer):
        super().__init__()
        if in_a_buffer:
            self.register_buffer("calls", torch.zeros(()))
        else:
            self.calls = 0

    def forward(self, features):
        self.calls += 1
        return features + torch.randn_like(features) / (10 + self.calls)


@fault("43", "recompilation", on=[wide_mlp], job=Job())
def python_counter_in_the_model(task, faulty):
    torch._dynamo.config.cache_size_limit = 1000  # Which silenced PyTorch's own warning.
    task.model.body.insert(0, Annealed(in_a_buffer=not faulty))
    task.model = torch.compile(task.model, backend="aot_eager")
    return for_seconds(12, task.steps(600))


class Throttled(nn.Module):
    def forward(self, features):
        time.sleep(0.025)
        return features


@fault("44", "load_balancing", on=[wide_mlp], ranks=2, job=Job(short=True))
def one_rank_on_a_throttled_device(task, faulty):
    task.model.body.append(Throttled() if faulty and dist.get_rank() == 1 else nn.Identity())
    task.replicate()
    return task.steps(150)


@fault("44", "load_balancing", on=[wide_mlp], ranks=2, job=Job())
def one_rank_gets_the_long_samples(task, faulty):
    task.replicate()
    task.batch_size = (704, 64)[dist.get_rank()] if faulty else 384
    return task.steps(250)


@fault("44", "step_outlier", on=[wide_mlp], job=Job())
def collections_walk_millions_of_objects(task, faulty):
    index = [[number] for number in range(3_000_000)]
    if not faulty:
        gc.freeze()
    for step, loss in enumerate(task.steps(600), 1):
        yield loss
        if step % 25 == 0:
            gc.collect()
    del index


def upload_metrics():
    time.sleep(0.6)


@fault("44", "step_outlier", on=[wide_mlp], job=Job())
def metrics_uploaded_in_the_loop(task, faulty):
    for step, loss in enumerate(task.steps(600), 1):
        yield loss
        if faulty and step % 50 == 0:
            upload_metrics()


@fault("45", "debug_mode_on", on=[deep_mlp], job=Job(short=True))
def anomaly_detection_left_on(task, faulty):
    torch.autograd.set_detect_anomaly(faulty)
    return for_seconds(5, task.steps(600))


@fault("45", "debug_mode_on", on=[deep_mlp], job=Job())
def anomaly_detection_around_each_pass(task, faulty):
    optimizer = task.adam()
    for inputs, targets in task.batches(300):
        optimizer.zero_grad()
        with torch.autograd.detect_anomaly() if faulty else contextlib.nullcontext():
            loss = task.loss(task.model(inputs), targets)
            loss.backward()
        optimizer.step()
        yield loss.item()


@lookalike("H24", on=[wide_mlp], job=Job())
def compiles_for_training_the_last_batch_and_validation(task):
    task.training = tuple(part[:30_000] for part in task.training)
    task.model = torch.compile(task.model, backend="aot_eager")
    steps = math.ceil(30_000 / task.batch_size)
    for step, loss in enumerate(task.steps(3 * steps), 1):
        yield loss
        if step % steps == 0:
            task.validate()


@lookalike("H24", on=[wide_mlp], job=Job(short=True))
def validates_and_saves_each_epoch(task):
    optimizer = task.adam()
    for epoch in range(3):
        for inputs, targets in task.batches(160):
            yield descend(optimizer, task.loss(task.model(inputs), targets))
        task.validate()
        torch.save({"model": task.model.state_dict(), "optimizer": optimizer.state_dict()}, f"epoch-{epoch}.pt")


@lookalike("H24", on=[wide_mlp], job=Job())
def rollouts_between_updates(task):
    """The policy acts on one state at a time, and then learns from what an expert would have done."""

    def collected():
        for states, advice in task.batches(12):
            with torch.no_grad():
                for state in states:
                    torch.distributions.Categorical(logits=task.model(state[None])).sample().item()
            yield from zip(states.split(64), advice.split(64), strict=True)

    task.batch_size = 2048
    return task.steps(collected())


@lookalike("H24", on=[wide_mlp], ranks=2, job=Job())
def two_ranks_in_step(task):
    task.replicate()
    return task.steps(500)
