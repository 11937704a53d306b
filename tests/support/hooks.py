"""Small trainings under a smdebug hook."""

import torch
from torch import nn

from stepscope.compat.smdebug import pytorch as smd

LOSS = "CrossEntropyLoss_output_0"


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


def hooked(model=None, every=1, out="run", **options):
    """A hook that by default saves everything at every step, with its model and loss."""
    torch.manual_seed(0)
    options = {"save_config": smd.SaveConfig(save_interval=every), **(options or {"save_all": True})}
    hook, model, loss = smd.Hook(out, **options), MLP() if model is None else model, nn.CrossEntropyLoss()
    hook.register_module(model)
    hook.register_loss(loss)
    return hook, model, loss


def batch(dtype=torch.float32):
    inputs = torch.randn(6, 4)
    return inputs.to(dtype), inputs[:, :3].argmax(1)


def train(model, loss, steps, dtype=torch.float32, lr=0.1):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=lr), []
    for _ in range(steps):
        inputs, labels = batch(dtype)
        optimizer.zero_grad()
        value = loss(model(inputs), labels)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def closed(hook):
    hook.close()
    assert hook.faults.disabled == {}
    return smd.create_trial(hook.out_dir)


def recorded(steps=3, **options):
    hook, model, loss = hooked(**options)
    train(model, loss, steps)
    return closed(hook)
