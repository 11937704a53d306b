"""Faults that show in the statistics of tensors."""

import math

import numpy as np

from support.planted.vitals import CHANCE, in_order, learning, loss_call, noisy
from support.rows import event, stat, step, steps

SAMPLED = range(0, 100, 10)


def sized(number, kind, name, rms, position=0, **columns):
    """A tensor of 100 values."""
    return stat(
        number,
        kind=kind,
        name=name,
        position=position,
        **{"norm": 10 * rms, "min": -2 * rms, "max": 2 * rms, **columns},
    )


def optimizer(at=0, name="Adam", serial=1, restored=False, **group):
    group = {"lr": 0.01, "eps": 1e-8, **group}
    return event("optimizer", at, name, "train.py:5", serial=serial, elements=1000, groups=[group], restored=restored)


def course(learns=False, first=None):
    losses = learning(100) if learns else noisy([CHANCE] * 100)
    losses[0] = first or losses[0]
    return [loss_call(), optimizer(weight_decay=0.5), *steps(losses)]


def exploding_tensor(tail=(1e2, 1e5, 1e9, *[1e12] * 30)):
    return steps([*learning(20), *tail])


def growing_attention(first=3.0, last=9e4):
    sizes = [first, *np.geomspace(first, last, 4), *[last] * 5]
    layer = {"layer_type": "attention"}
    return in_order(
        [
            *course(),
            *(sized(n, "activation", "block.<attention>", s / 2, **layer) for n, s in zip(SAMPLED, sizes, strict=True)),
        ]
    )


def saturated_activation(rms=0.99, position=0, learns=False):
    layers = [("act", rms, position, "Tanh"), ("head", 1.0, 1, "Linear")]
    return in_order(
        [
            *course(learns),
            *(sized(n, "activation", *layer[:3], layer_type=layer[3]) for n in SAMPLED for layer in layers),
        ]
    )


def poor_weight_initialization(first=2e4, *more):
    return in_order(
        [
            *more,
            *course(True, first),
            sized(0, "prediction", "cross_entropy", 1e4),
            sized(0, "weight", "fc.weight", 1.0),
        ]
    )


def constant_weights(*values):
    """None is a matrix of random values."""
    ranges = [{} if value is None else {"min": value, "max": value} for value in values]
    return [sized(0, "weight", f"fc{place}.weight", 0.1, place, **own) for place, own in enumerate(ranges)]


def weight_update_ratio(ratio=1e-6, learns=False, first=None, gradient=1e-2):
    sizes = {"weight": 0.1, "update": 0.1 * ratio, "gradient": gradient}
    return in_order(
        [*course(learns, first), *(sized(n, kind, "fc.weight", rms) for n in SAMPLED for kind, rms in sizes.items())]
    )


def weights_collapsing(last=1e-4, learns=False):
    sizes = np.geomspace(0.1, last, len(SAMPLED))
    return in_order(
        [*course(learns), *(sized(n, "weight", "fc.weight", rms) for n, rms in zip(SAMPLED, sizes, strict=True))]
    )


def precision_loss(dtype="bfloat16", unchanged=1.0, zero_gradients=0.0):
    kinds = {"weight": 0.0, "gradient": zero_gradients, "update": unchanged}
    rows = [
        sized(n, kind, "norm.weight", 1.0, dtype=dtype, shape=[100], zero_share=z)
        for n in SAMPLED
        for kind, z in kinds.items()
    ]
    return in_order([*course(True), *rows])


def loss_scale_collapse(skipped=range(100), first=2.0**16):
    rows, scale = [], first
    for number, loss in enumerate(learning(100)):
        rows.append(step(number, float(loss), loss_scale=scale, skipped=number in skipped))
        scale /= 2 if rows[-1].skipped else 1
    return rows


def input_scale(rms=120.0, first_layer="Linear", rescaled=None, dtype="float32"):
    rows = []
    for number in SAMPLED:
        rows += [
            sized(number, "input", "input[0]", rms, dtype=dtype),
            sized(number, "activation", "first", rms, layer_type=first_layer),
        ]
        rows += [sized(number, "input", "first.<input>", rescaled, 4)] if rescaled else []
    return rows


def validation_inputs(mean, deviation):
    seen = {"name": "input[0]", "elements": 400, "mean": mean, "norm": 20 * math.hypot(mean, deviation)}
    return [*input_scale(1.0), event("evaluation", 90, "Net", training=False, input=seen)]


def zero_gradients(loss=1.0):
    return in_order([*steps([loss] * 100), *(sized(n, "gradient", "fc.weight", 0.0) for n in SAMPLED)])
