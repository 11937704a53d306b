"""Faults that show in the losses, the gradients and the first facts about the loop."""

import math

import numpy as np

from support.rows import evaluation, event, stat, step, steps

CHANCE = math.log(10)


def noisy(values, spread=0.02):
    return np.asarray(values) + np.random.default_rng(0).normal(0, spread, len(values))


def learning(count=300):
    return noisy(0.2 + 2.1 * np.exp(-5 * np.arange(count) / count))


def in_order(rows):
    """As a worker writes them."""
    return sorted(rows, key=lambda row: getattr(row, "train_step", row.step))


def loss_call(function="cross_entropy", number=0, where="train.py:8", **facts):
    usual = {
        "reduction": "mean", "input_shape": [64, 10], "target_shape": [64], "producer": "Addmm", "classes": 10,
        "input_min": -3.0, "input_max": 3.0, "row_sum_min": -4.0, "row_sum_max": 5.0, "chance": CHANCE,
        "model": "Net", "is_the_loss": True,
    }  # fmt: skip
    usual["target_shape"] = [64, 10] if function == "kl_div" else [64]
    return event("loss_call", number, function, where, function=function, **{**usual, **facts})


def non_finite(at=30, phase="forward", layer="block.2", **facts):
    origin = event("non_finite", at, layer or "", phase=phase, layer=layer, **facts)
    return in_order([origin, *steps([*learning(at), *[math.nan] * 5])])


def relu(number, dead, units=100, inputs=64, name="act", position=0):
    """`dead` is how many of the first units are silent, or which ones."""
    fired = np.ones(units, bool)
    fired[slice(dead) if isinstance(dead, int) else dead] = False
    return stat(
        number, kind="activation", name=name, position=position, layer_type="ReLU", shape=[inputs, units],
        elements=inputs * units, units=units, active_units=np.packbits(fired).tobytes().hex(),
    )  # fmt: skip


def dead_relu(dead=95, samples=10, **layer):
    return [relu(0, 0, **layer), *(relu(10 * n, dead, **layer) for n in range(1, samples + 1))]


def vanishing_gradient(sizes=(1e-9, 1e-7, 1e-5, 1e-3, 1e-1), at=range(0, 50, 10), update=0.0, shape=(10, 10)):
    """Each layer has 100 weights of size 1, so a norm is ten times a root mean square."""
    return [
        stat(number, kind=kind, name=f"fc{place}.weight", position=place, norm=10 * value, shape=list(shape))
        for number in at
        for place, size in enumerate(sizes)
        for kind, value in (("gradient", size), ("weight", 1.0), ("update", update))
    ]


def loss_not_decreasing(count=300):
    return [loss_call(), *steps(noisy([CHANCE] * count))]


def overfit(validation=(1.5, 1.0, 0.8, 1.0, 1.3, 1.6, 1.9), training=None, batches=8, spread=0.02):
    losses = learning(50 * len(validation)) if training is None else training
    passes = [evaluation(50 * n, noisy([mean] * batches, spread)) for n, mean in enumerate(validation, 1)]
    return in_order([*(row for rows in passes for row in rows), *steps(losses)])


def gradients_not_cleared(at=1, where="train.py:41", by_hand=False):
    return [event("stale_gradients", at, "SGD", where, parameter="fc.weight", by_hand=by_hand)]


def parameters_not_optimized(at=1, **facts):
    usual = {
        "missing": 2, "names": ["head.weight", "head.bias"], "missing_elements": 100, "model_elements": 1000,
        "optimized": 4, "all_upstream": False, "unregistered": False, "held_but_unused": 0, "in_eval_mode": False,
        "loaded": False, "trained_before": False, "copy_of_another": False, "optimizer": "Adam",
    }  # fmt: skip
    return [event("coverage", at, "Net", "train.py:5", **{**usual, **facts})]


PROBABILITIES = {"input_min": 0.0, "input_max": 0.9, "row_sum_min": 1.0, "row_sum_max": 1.0}


def wrong_loss_input():
    return [loss_call(producer="Softmax", **PROBABILITIES)]


def dataloader(waits=(30.0,) * 101, work_ms=10.0, **loader):
    usual = {"samples": 1000, "num_workers": 0, "persistent_workers": False, "batch_size": 32, "cores": 8}
    timed = [step(n, 1 / (n + 1), data_ms=wait, duration_ms=wait + work_ms) for n, wait in enumerate(waits)]
    return [event("loader", 0, "Photos", "train.py:7", **{**usual, **loader}), *timed]
