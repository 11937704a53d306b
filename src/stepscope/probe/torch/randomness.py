"""The state of torch's random generators. Reading it waits for no device."""

from __future__ import annotations

import torch
from torch import Tensor

from stepscope.probe.torch.tensors import DEVICES

RandomState = dict[str, Tensor]


def random_state(device: torch.device | None) -> RandomState:
    state = {"cpu": torch.default_generator.get_state()}
    if device is not None and device.type in DEVICES[1:]:
        state[str(device)] = getattr(torch, device.type).get_rng_state(device)
    return state


def set_random_state(state: RandomState | None) -> None:
    for name, values in (state or {}).items():
        if name == "cpu":
            torch.set_rng_state(values)
        else:
            getattr(torch, torch.device(name).type).set_rng_state(values, torch.device(name))


def is_same(first: RandomState, second: RandomState) -> bool:
    return all(
        name in second and state.numpy().tobytes() == second[name].numpy().tobytes() for name, state in first.items()
    )
