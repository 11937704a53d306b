"""Each function gives inputs and targets in random order, with float inputs at about unit scale."""

import functools

import torch

VOCABULARY = 16
LENGTH = 12


@functools.cache
def raw_digits():
    from sklearn.datasets import load_digits  # Slow to import, and no job needs it.

    return load_digits()


def points(count=2560, classes=10):
    inputs = torch.randn(count, 20)
    directions = torch.linalg.qr(torch.randn(20, classes)).Q  # Orthonormal, so that the classes are balanced.
    return inputs, (inputs @ directions).argmax(1)


def surface(count=2560, noise=0.1):
    inputs = torch.randn(count, 20)
    heights = inputs[:, :4].sum(1, keepdim=True) / 2 + inputs[:, 4:5].mul(2).sin() / 2
    return inputs, heights + noise * torch.randn(count, 1)


def digits():
    raw = raw_digits()
    order = torch.randperm(len(raw.target))
    images = torch.tensor(raw.images, dtype=torch.float32).unsqueeze(1)[order]
    return (images - images.mean()) / images.std(), torch.tensor(raw.target)[order]


def sentences(count=4608):
    """Tokens and the tokens after them. Each has four equally likely successors, so no honest loss is under ln 4."""
    ring = torch.randperm(VOCABULARY)
    successors = ring[(torch.arange(VOCABULARY)[:, None] + torch.tensor([0, 3, 6, 10])) % VOCABULARY]
    columns = [torch.randint(VOCABULARY, (count,))]
    for _ in range(LENGTH):
        columns.append(successors[columns[-1], torch.randint(4, (count,))])
    text = torch.stack(columns, 1)
    return text[:, :-1], text[:, 1:]


def rare_events(count=300_000):
    """Six positives in a thousand, which one feature hints at."""
    labels = (torch.rand(count) < 0.006).long()
    inputs = torch.randn(count, 20)
    inputs[:, 0] += labels
    return inputs, labels
