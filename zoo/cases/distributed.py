"""Replicas that part. The runner starts the ranks, with one seed, and their process group."""

import contextlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from zoo.case import fault
from zoo.parts.tasks import descend, lstm, mlp, regression


@fault("29", "ranks_diverged", on=[mlp], loop=True, ranks=2)
def forward_bypasses_the_wrapper(task, faulty):
    task.keep_own_shard()
    wrapper = DistributedDataParallel(task.model)
    task.model = wrapper.module if faulty else wrapper
    return task.fit(40)


@fault("29", "ranks_diverged", step=15, on=[lstm], loop=True, ranks=2)
def stepped_without_synchronising(task, faulty):
    task.keep_own_shard()
    task.model = DistributedDataParallel(task.model)
    optimizer, losses = task.adam(), []
    for step, (inputs, targets) in enumerate(task.batches(40)):
        with task.model.no_sync() if faulty and step >= 15 else contextlib.nullcontext():
            losses.append(descend(optimizer, task.loss(task.model(inputs), targets)))
    return losses


@fault("29", "ranks_diverged", step=22, on=[regression], loop=True, ranks=2)
def weights_clamped_on_one_rank(task, faulty):
    task.keep_own_shard()
    task.model = DistributedDataParallel(task.model)
    optimizer = task.adam()
    losses = task.fit(22, optimizer)
    if not faulty or dist.get_rank() == 0:
        with torch.no_grad():
            task.model.module.head.weight.clamp_(-0.1, 0.1)
    return losses + task.fit(28, optimizer)
