"""The three trainings that every tool is measured on. They need nothing but torch."""

import torch
import torch.nn.functional as F
from torch import nn


def _mlp():
    layers = [nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers), torch.randn(64, 256), torch.randint(10, (64,))


def _cnn():
    layers = []
    for narrow, wide in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(narrow, wide, 3, padding=1), nn.BatchNorm2d(wide), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, torch.randn(16, 3, 32, 32), torch.randint(10, (16,))


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second_norm(x))


class _Gpt(nn.Module):
    def __init__(self, vocabulary=256, width=128, length=64):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x))).flatten(0, 1)


def _gpt():
    return _Gpt(), torch.randint(256, (8, 64)), torch.randint(256, (8 * 64,))


def _stack(depth):
    layers = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(depth)]
    for layer in layers:
        nn.init.orthogonal_(layer[0].weight)  # Or the gradients would underflow, which takes a slower path.
    return nn.Sequential(*layers), torch.randn(64, 64), torch.randint(10, (64,))


WORKLOADS = {"MLP": _mlp, "CNN": _cnn, "GPT": _gpt}


class Training:
    """Labels are drawn anew at each step, so nothing is learnt and the steps stay alike however many are run."""

    def __init__(self, name):
        """`name` is that of a workload, or the number of layers of a plain stack."""
        torch.manual_seed(0)
        self.model, self.inputs, self.labels = _stack(name) if isinstance(name, int) else WORKLOADS[name]()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)

    def step(self):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(self.inputs), self.labels.random_(10))
        loss.backward()
        self.optimizer.step()
