"""Loops that are unusual and sound, and faults in forms that only the probe can tell apart."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.recording import record
from support.training import batches, data, fit, mlp
from torch import nn
from torch.utils.data import Dataset, Subset

from stepscope.probe.torch.generators import shared_generator


def looped(body, steps=12):
    def train():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs, labels in batches(steps):
            optimizer.zero_grad()
            body(model, optimizer, inputs, labels)
            optimizer.step()

    return train


def adversarial(model, optimizer, inputs, labels):
    F.cross_entropy(model(inputs.requires_grad_()), labels).backward()
    optimizer.zero_grad()
    F.cross_entropy(model(inputs.detach() + 0.01 * inputs.grad.sign()), labels).backward()


def sharpness_aware(model, optimizer, inputs, labels):
    F.cross_entropy(model(inputs), labels).backward()
    nudges = [(p, 0.01 * p.grad) for p in model.parameters()]
    with torch.no_grad():
        for parameter, nudge in nudges:
            parameter += nudge
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    with torch.no_grad():
        for parameter, nudge in nudges:
            parameter -= nudge


def pairwise(model, optimizer, inputs, labels):
    scores = model(inputs)[:, 0]
    ((scores[:, None] - scores) * (labels[:, None] > labels[None, :])).sigmoid().mean().backward()


def norm_only(model, optimizer, inputs, labels):
    nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
    F.cross_entropy(model(inputs), labels).backward()


@pytest.mark.parametrize("body", [adversarial, sharpness_aware, pairwise, norm_only])
def test_a_sound_loop_raises_no_alarm(body):
    assert record(looped(body)).alarms == []


def test_a_head_whose_output_is_ignored_is_only_noted():
    class WithPooler(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Parameter(torch.ones(3))
            self.body, self.pooler, self.head = nn.Linear(20, 20), nn.Linear(20, 20), nn.Linear(20, 10)

        def forward(self, inputs):
            hidden = self.body(inputs)
            self.pooler(hidden)
            return self.head(hidden)

    (note,) = record(lambda: fit(WithPooler())).run.findings
    assert (note.rule, note.severity, note.subject) == ("no_gradient", "info", "pooler")


def test_splits_that_one_line_evaluates_stay_apart():
    def train():
        (inputs, labels), model = data(64), mlp()

        @torch.no_grad()
        def estimate():
            for split in ("train", "val"):
                F.cross_entropy(model(inputs * len(split)), labels)

        fit(model, 2)
        estimate()

    assert [source.partition(" ")[2] for source in record(train).steps("eval")["source"]] == ["(train)", "(val)"]


class Jitter:
    def __init__(self):
        self.source = random.Random(0)

    def __call__(self, value):
        return value + self.source.random()


class Drawing(Dataset):
    def __init__(self, transform=None):
        self.rng, self.transform = np.random.default_rng(0), transform

    def __getitem__(self, index):
        return self.noise()

    def noise(self):
        return self.rng.random()


class Transforming(Drawing):
    def __getitem__(self, index):
        return self.transform(index)


class Reseeding(Drawing):
    def __getitem__(self, index):
        self.rng = np.random.default_rng(torch.initial_seed() + index)
        return self.noise()


@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        (Drawing(), "dataset.rng"),
        (Subset(Drawing(), [0]), "dataset.dataset.rng"),
        (Transforming(Jitter()), "dataset.transform.source"),
        (Transforming(abs), None),
        (Reseeding(), None),
    ],
)
def test_a_generator_counts_only_if_fetching_draws_from_it_unseeded(dataset, name):
    assert shared_generator(dataset) == name


def test_odd_shapes_and_calls_switch_nothing_off():
    class Transposing(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 9)

        def forward(self, tokens):
            scores = self.embed(tokens)
            scores[:0].softmax(-1)
            return scores.permute(1, 2, 0)

    def train():
        model, tokens = Transposing(), torch.randint(9, (5, 7))
        model.load_state_dict(strict=False, state_dict={})
        return fit(model, feed=[(tokens, tokens.T)] * 3)

    watched = record(train)
    assert watched.steps()["loss"].tolist() == watched.result
