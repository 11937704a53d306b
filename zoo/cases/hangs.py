"""Ranks that wait for ever, and healthy pauses that are as long."""

import queue
import time

import torch
import torch.distributed as dist

from zoo.case import Job, fault, lookalike
from zoo.parts.tasks import descend, wide_mlp

TIMEOUT = 5


def hang(*blame, stall_timeout=TIMEOUT, short=False):
    job = Job(short=short, stall_timeout=stall_timeout, blame=blame)
    return fault("30", "stalled_training", on=[wide_mlp], ranks=2, job=job)


@hang(("rank0", "dist.barrier()"), short=True)
def barrier_inside_the_saving_branch(task, faulty):
    task.replicate()
    for step, loss in enumerate(task.steps(120), 1):
        yield loss
        if step % 50 == 0:
            if dist.get_rank() == 0:
                torch.save(task.model.module.state_dict(), "checkpoint.pt")
            if dist.get_rank() == 0 or not faulty:
                dist.barrier()


@hang(("rank1", "dist.all_reduce(accuracy"))
def metric_reduced_on_one_rank(task, faulty):
    metrics = dist.new_group()
    task.replicate()
    for step, loss in enumerate(task.steps(120), 1):
        yield loss
        logs = dist.get_rank() == dist.get_world_size() - 1
        if step % 50 == 0 and (logs or not faulty):
            with torch.no_grad():
                inputs, targets = task.held_out
                accuracy = (task.model.module(inputs[:512]).argmax(1) == targets[:512]).float().mean()
            dist.all_reduce(accuracy, group=metrics)


# One rank has a batch too many or the other one too few, so either may be named, with its own line.
@hang(("rank0", "loss.backward()"), ("rank1", "dist.barrier()"))
def shards_of_unequal_length(task, faulty):
    task.replicate()
    optimizer = task.adam()
    for _ in range(2):
        for inputs, targets in task.batches(61 if faulty and dist.get_rank() == 0 else 60):
            loss = task.loss(task.model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()
        dist.barrier()


@hang(("rank1", "prefetched.get()"), stall_timeout=None)
def one_rank_waits_for_a_dead_prefetcher(task, faulty):
    task.replicate()
    optimizer, prefetched = task.adam(), queue.Queue()
    for batch in task.batches(70 if faulty and dist.get_rank() == 1 else 120):
        prefetched.put(batch)
    for _ in range(120):
        inputs, targets = prefetched.get()
        yield descend(optimizer, task.loss(task.model(inputs), targets))


@torch.no_grad()
def validate_for(seconds, task, model):
    model.eval()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for inputs, targets in zip(*(part.split(512) for part in task.held_out), strict=True):
            task.loss(model(inputs), targets).item()
    model.train()


@lookalike("H24", on=[wide_mlp], job=Job(stall_timeout=TIMEOUT))
def validation_outlasts_the_timeout(task):
    for step, loss in enumerate(task.steps(400)):
        yield loss
        if step == 250:
            validate_for(TIMEOUT + 3, task, task.model)


@lookalike("H24", on=[wide_mlp], ranks=2, job=Job())
def first_rank_validates_while_the_other_waits(task):
    task.replicate()
    for step, loss in enumerate(task.steps(400)):
        yield loss
        if step == 250:
            if dist.get_rank() == 0:
                validate_for(2, task, task.model.module)
            dist.barrier()
