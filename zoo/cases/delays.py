"""Known delays. Steps take turns at having one at each site, and none, so that a noisy machine slows all alike."""

import itertools
import random
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader

from zoo.case import Job, lookalike
from zoo.parts.tasks import descend, mlp

DELAY = 0.08
ROUNDS = 13
PHASE_OF = {"dataset": "data", "forward": "forward", "backward": "backward", "optimizer": "optimizer", "loop": "other"}


class Planter:
    """Sleeps at the site whose turn it is."""

    def __init__(self):
        self.site, self.slept = None, 0.0

    def reach(self, site):
        if site == self.site:
            started = time.perf_counter()
            time.sleep(DELAY)
            self.site, self.slept = None, time.perf_counter() - started


class LateRows:
    def __init__(self, rows, planter):
        self.rows, self.planter = rows, planter

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.planter.reach("dataset")
        return self.rows[index]


class LateLayer(nn.Module):
    def __init__(self, planter):
        super().__init__()
        self.planter = planter

    def forward(self, features):
        self.planter.reach("forward")
        features.register_hook(lambda gradient: self.planter.reach("backward"))
        return features


class LateMomentum(torch.optim.SGD):
    def __init__(self, parameters, planter):
        super().__init__(parameters, lr=0.05, momentum=0.9)
        self.planter = planter

    def step(self):
        self.planter.reach("optimizer")
        return super().step()


def take_turns(task, planter, sites, update=descend):
    """In a distributed job the last rank is late, and the others wait for it."""
    distributed = dist.is_initialized()
    late = not distributed or dist.get_rank() == dist.get_world_size() - 1
    optimizer = LateMomentum(task.model.parameters(), planter)
    loader = DataLoader(LateRows(task.dataset, planter), task.batch_size, shuffle=True)
    batches = (batch for _ in itertools.count() for batch in loader)
    # In an order that every rank draws alike. A fixed one would fall in with the steps that stepscope samples.
    turns = [site for _ in range(ROUNDS) for site in random.sample([None, *sites], len(sites) + 1)]
    for site in [None, *turns]:
        planter.site, planter.slept = site if late else None, 0.0
        inputs, targets = next(batches)
        planter.reach("loop")
        yield {
            "loss": update(optimizer, task.loss(task.model(inputs), targets)),
            "site": site and (f"a rank's {site}" if distributed else site),
            "phase": PHASE_OF.get(site) if late else "communication",
            "slept_ms": planter.slept * 1000,
        }


def planted_in(task):
    planter = Planter()
    task.model.body.append(LateLayer(planter))
    return planter


@lookalike("D1", on=[mlp], job=Job(short=True, delays=True))
def one_process(task):
    return take_turns(task, planted_in(task), PHASE_OF)


@lookalike("D2", on=[mlp], ranks=2, job=Job(short=True, delays=True))
def replicas(task):
    planter = planted_in(task)
    task.replicate()
    return take_turns(task, planter, ["dataset", "forward", "backward"])


@lookalike("D2", on=[mlp], ranks=2, job=Job(delays=True))
def averaged_by_hand(task):
    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        gradients = [parameter.grad for parameter in task.model.parameters()]
        flat = parameters_to_vector(gradients)
        dist.all_reduce(flat)
        vector_to_parameters(flat / dist.get_world_size(), gradients)
        optimizer.step()
        return loss.item()

    task.keep_own_shard()
    return take_turns(task, planted_in(task), ["dataset", "forward", "backward"], update)
