"""Tiny networks. Most are a `body` and a `head`, so that a case can come between the two."""

import torch
from torch import nn

from zoo.parts.datasets import LENGTH, VOCABULARY


class Network(nn.Module):
    def __init__(self, body, width, outputs):
        super().__init__()
        self.body = body
        self.head = nn.Linear(width, outputs)

    def forward(self, inputs):
        return self.head(self.body(inputs))


def perceptron(outputs=10, *, inputs=20, width=64, depth=2, activation=nn.ReLU, norm=None, dropout=0.0):
    layers = []
    for index in range(depth):
        layers.append(nn.Linear(width if index else inputs, width))
        if norm:
            layers.append(norm(width))
        layers.append(activation())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return Network(nn.Sequential(*layers), width, outputs)


def convnet(*, regularised=True):
    layers = []
    for before, after, stride in ((1, 8, 1), (8, 16, 2)):
        layers.append(nn.Conv2d(before, after, 3, stride, padding=1, bias=not regularised))
        if regularised:
            layers.append(nn.BatchNorm2d(after))
        layers.append(nn.ReLU())
    last = [nn.Dropout(0.2)] if regularised else [nn.Linear(256, 256), nn.ReLU()]
    return Network(nn.Sequential(*layers, nn.Flatten(), *last), 256, 10)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, features):
        return features + self.branch(features)


def residual_network(outputs=10, blocks=3):
    return Network(nn.Sequential(nn.Linear(20, 32), *(Residual(32) for _ in range(blocks))), 32, outputs)


class RowReader(nn.Module):
    """Reads an image as a sequence of rows."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 32, batch_first=True)

    def forward(self, images):
        return self.lstm(images.squeeze(1))[0][:, -1]


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, features, hidden):
        normed = self.norm(features)
        query, key, value = (
            layer(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
        if hidden is not None:
            scores = scores.masked_fill(hidden, -torch.inf)
        return features + self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    def __init__(self, *, causal=True, heads=2, dropout=0.0):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 32)
        self.positions = nn.Embedding(LENGTH, 32)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.attention = Attention(32, heads)
        self.feedforward = Residual(32)
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, VOCABULARY)
        self.register_buffer("future", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1) if causal else None)

    def forward(self, tokens, hidden=None):
        features = self.dropout(self.tokens(tokens) + self.positions(torch.arange(LENGTH)))
        features = self.attention(features, self.future if hidden is None else hidden)
        return self.head(self.norm(self.feedforward(features)))


class RecurrentLanguageModel(nn.Module):
    def __init__(self, *, bidirectional):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 16)
        self.lstm = nn.LSTM(16, 16 if bidirectional else 32, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.lstm(self.tokens(tokens))[0])
