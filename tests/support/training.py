"""A small classification task that learns in a fraction of a second, and parts to vary it with."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def seed(number=0):
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def data(samples=2048):
    seed()
    inputs = torch.randn(samples, 20)
    return inputs, (inputs @ torch.randn(20, 10)).argmax(1)


def mlp(*middle):
    return nn.Sequential(nn.Linear(20, 64), *middle, nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def batches(steps, inputs=None, labels=None, size=64):
    if inputs is None:
        inputs, labels = data()
    for _ in range(steps):
        chosen = torch.randint(len(inputs), (size,))
        yield inputs[chosen], labels[chosen]


def fit(model=None, steps=20, optimizer=None, loss_of=F.cross_entropy, feed=None):
    """The ordinary loop. Returns its losses."""
    seed()
    model = mlp() if model is None else model
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)
    losses = []
    for inputs, labels in feed or batches(steps):
        optimizer.zero_grad()
        loss = loss_of(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def fingerprint(*models):
    """Every bit of the weights, the buffers and the three random states."""
    tensors = [tensor for model in models for tensor in model.state_dict().values()]
    bits = [tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors]
    return bits, torch.get_rng_state().numpy().tobytes(), np.random.get_state()[1].tobytes(), random.getstate()


def gradient_norm(model):
    return torch.cat([p.grad.double().flatten() for p in model.parameters() if p.grad is not None]).norm().item()
