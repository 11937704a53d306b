"""A model with its data and its loss, and the sound loops for cases whose fault lies elsewhere."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from zoo.parts import datasets, models


@dataclass
class Task:
    model: nn.Module
    training: tuple
    held_out: tuple
    loss: Callable = F.cross_entropy
    batch_size: int = 64
    rate: float = 3e-3
    uses_loader: bool = False

    @property
    def dataset(self):
        return TensorDataset(*self.training)

    def keep_own_shard(self):
        self.training = tuple(part[dist.get_rank() :: dist.get_world_size()] for part in self.training)

    def replicate(self):
        self.keep_own_shard()
        self.model = DistributedDataParallel(self.model)

    def adam(self, parameters=None, **options):
        return torch.optim.Adam(parameters or self.model.parameters(), **{"lr": self.rate, **options})

    def epoch(self):
        if self.uses_loader:
            return DataLoader(self.dataset, self.batch_size, shuffle=True)
        inputs, targets = self.training
        return ((inputs[rows], targets[rows]) for rows in torch.randperm(len(inputs)).split(self.batch_size))

    def batches(self, steps):
        return itertools.islice((batch for _ in itertools.count() for batch in self.epoch()), steps)

    def fit(self, batches, optimizer=None, scheduler=None):
        """Train on the given batches, or on that many shuffled ones."""
        optimizer = optimizer or self.adam()
        losses = []
        for inputs, targets in self.batches(batches) if isinstance(batches, int) else batches:
            losses.append(descend(optimizer, self.loss(self.model(inputs), targets)))
            if scheduler:
                scheduler.step()
        return losses

    def steps(self, batches):
        """Like `fit`, but yields each loss as its step ends."""
        optimizer = self.adam()
        for inputs, targets in self.batches(batches) if isinstance(batches, int) else batches:
            yield descend(optimizer, self.loss(self.model(inputs), targets))

    def fit_in_float16(self, batches, scale=2.0**12):
        optimizer, scaler = self.adam(), torch.amp.GradScaler("cpu", init_scale=scale)
        losses = []
        for inputs, targets in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = self.loss(self.model(inputs), targets)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        return losses

    @torch.no_grad()
    def held_out_loss(self):
        inputs, targets = self.held_out
        return self.loss(self.model(inputs), targets).item()

    def validate(self):
        self.model.eval()
        loss = self.held_out_loss()
        self.model.train()
        return loss


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def split(data, count):
    return tuple(part[:count] for part in data), tuple(part[count:] for part in data)


def mlp():
    """32 steps an epoch."""
    return Task(models.perceptron(), *split(datasets.points(), 2048))


def regularised_mlp():
    return Task(models.perceptron(norm=nn.BatchNorm1d, dropout=0.1), *split(datasets.points(), 2048))


def layer_norm_mlp():
    return Task(models.perceptron(norm=nn.LayerNorm), *split(datasets.points(), 2048))


def wide_mlp():
    """Steps that are long enough to time, and more data than a job gets through."""
    model = models.perceptron(width=640, depth=3)
    return Task(model, *split(datasets.points(140_000), 131_072), batch_size=128, rate=3e-4)


def deep_mlp():
    """Many small operators."""
    model = models.residual_network(blocks=12)
    return Task(model, *split(datasets.points(140_000), 131_072), batch_size=128, rate=1e-3)


def binary():
    inputs, labels = datasets.points(classes=2)
    data = split((inputs, labels[:, None].float()), 2048)
    return Task(models.perceptron(1), *data, F.binary_cross_entropy_with_logits)


def regression():
    return Task(models.perceptron(1), *split(datasets.surface(), 2048), F.mse_loss)


def cnn():
    """30 steps an epoch."""
    return Task(models.convnet(), *split(datasets.digits(), 1440), batch_size=48, uses_loader=True)


def plain_cnn():
    return Task(models.convnet(regularised=False), *split(datasets.digits(), 1440), batch_size=48, rate=1e-3)


def lstm():
    model = models.Network(models.RowReader(), 32, 10)
    return Task(model, *split(datasets.digits(), 1440), batch_size=48, rate=1e-2, uses_loader=True)


def transformer():
    return Task(models.LanguageModel(), *split(datasets.sentences(), 4480), token_loss, batch_size=16)


def regularised_transformer():
    return Task(models.LanguageModel(dropout=0.1), *split(datasets.sentences(), 4480), token_loss, batch_size=16)
