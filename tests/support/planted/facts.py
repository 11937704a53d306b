"""Faults that show in what the probe notes of the loop and the data."""

from support.planted.tensors import optimizer
from support.planted.vitals import in_order, learning, loss_call, noisy, overfit
from support.rows import event, step, steps


def gradients_discarded(at=(4, 5, 6), last=True):
    counts = [{"since": at[0], "steps": n, "passes": n, "last": last} for n in range(1, len(at) + 1)]
    return in_order(
        [
            optimizer(),
            *steps(learning(50)),
            *(event("discarded_gradients", n, "Adam", **c) for n, c in zip(at, counts, strict=True)),
        ]
    )


def no_gradient(samples=3, **facts):
    usual = {
        "missing": 2,
        "names": ["body.weight", "body.bias"],
        "reached": 2,
        "upstream": True,
        "detached": False,
        "checkpointed": False,
    }
    return [event("unreached", 6 + n, "Net", **{**usual, **facts}, samples=n) for n in range(1, samples + 1)]


def clipping_misplaced(*moments):
    moments = moments or ["scaled"] * 3
    return [
        event("clipping", n, "clipping", moment=moment, limit=1.0, scale=65536.0) for n, moment in enumerate(moments)
    ]


def loss_broadcast(input_shape=(64, 1), target_shape=(64,)):
    return [loss_call("mse_loss", input_shape=input_shape, target_shape=target_shape), step(0)]


def wrong_mode(**facts):
    usual = {
        "training": False,
        "before": True,
        "after_evaluation": True,
        "batch_norms": 2,
        "dropouts": 1,
        "untouched_statistics": False,
    }
    return [event("training_mode", 30, "Net", **{**usual, **facts})]


def validation_in_train_mode(at=(30, 60, 90), **facts):
    facts = {"training": True, "batch_norms": 2, "dropouts": 0, **facts}
    return [*wrong_mode(training=True), *(event("evaluation", n, "Net", "train.py:20", **facts) for n in at)]


def schedule_mismatch(
    rate=lambda n: 0.1 * 0.1 ** (n // 3), every=1, name="StepLR", length=200, final=False, serial=1, **facts
):
    """The scheduler steps after every so many updates."""
    usual = {"serial": serial, "horizon": None, "since": 0, "epochs": 1, "base_lr": 0.1, "alone": True, **facts}
    return [
        event(
            "schedule",
            n,
            name,
            "train.py:6",
            **usual,
            steps=n,
            position=n // every,
            lr=rate(n // every),
            final=final and n == length,
        )
        for n in range(0, length + 1, 4)
    ]


def state_not_restored(**facts):
    usual = {
        "filled": 0,
        "missing": 6,
        "unexpected": 6,
        "missing_key": ["fc.weight"],
        "unexpected_key": ["module.fc.weight"],
    }
    renaming = {"would_fit": 6, "prefix": "module.", "action": "remove"}
    return [event("state_loaded", 0, "Net", "train.py:4", **{**usual, **renaming, **facts})]


def resumed(after, restored=False):
    load = event("state_loaded", 50, "Net", "train.py:30", filled=6, missing=0, unexpected=0)
    return in_order([optimizer(), load, optimizer(50, serial=2, restored=restored), *steps([*[0.01] * 50, *after])])


def overtraining(validation=(1.5, *[1.0] * 12)):
    return overfit(validation, training=noisy([2.0] * 5 + [0.5] * (50 * len(validation) - 5)))


def epochs(*batches, **facts):
    usual = {
        "shuffled": True,
        "sampler_epoch": None,
        "iterable": False,
        "num_workers": 0,
        "generator": None,
        "model": "Net",
    }
    return [event("epoch", 30 * n, "Photos", **{**usual, **facts}, batches=own) for n, own in enumerate(batches)]


def repeated_batches():
    return epochs([1, 2, 3], [1, 2, 3])


def labelled(pairs_at, count=32, neighbours=0.1, **facts):
    """`pairs_at` gives a batch's labels, predictions and their counts."""
    shared = {"classes": 10, "equal_neighbours": neighbours, "model": "Net", **facts}
    return [event("labels", 10 * n, "cross_entropy", pairs=pairs_at(n), **shared) for n in range(count)]


def unshuffled_data(pairs_at=lambda n: [[n // 4, n // 4, 64]]):
    return labelled(pairs_at, neighbours=1.0)


def class_imbalance(rare=1, predicted=0):
    return labelled(lambda n: [[0, 0, 64 - rare], [1, predicted, rare]])


def nlp_sequence_ratio(share=0.9):
    return [event("tokens", n, "input[0]", model="Net", frequent=[[0, share], [7, 0.02]]) for n in range(8)]


def label_leakage(earlier=0.2, last=2.7, shift=1):
    return labelled(lambda n: [], 8, shift=shift, sequences=16, last_loss=16 * last, earlier_loss=16 * earlier)
