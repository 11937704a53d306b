"""Describe a batch's labels: how they are spread over the classes, and how they relate to the model's input."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepscope.probe.torch.courier import Courier
from stepscope.probe.torch.loss_inputs import LossCall
from stepscope.probe.torch.reduce import spread_sample
from stepscope.probe.torch.tensors import readable
from stepscope.probe.values import Array, array

MOST_CLASSES = 1000

_ROWS = 256
_SEQUENCES = 32
_FEATURES = 256
_SCORES = 64
_ELEMENTS = 1 << 20

Facts = dict[str, Any]


def describe_labels(call: LossCall, first_input: Tensor | None, courier: Courier) -> Callable[[], Facts] | None:
    """Start reading. The function returned gives the facts once the values are in. Call it inside `Unseen`."""
    scores, labels = readable(call.prediction), readable(call.target)
    inputs = None if first_input is None else readable(first_input)
    if scores is None or labels is None or not labels.numel() or not labels.dim():
        return None
    read: dict[str, Array] = {}
    shapes: dict[str, tuple[int, ...]] = {}

    def take(name: str, tensor: Tensor) -> None:
        read[name], shapes[name] = courier.array(tensor.to(torch.float32, copy=True).reshape(-1)), tuple(tensor.shape)

    classes = 0
    if call.function in ("cross_entropy", "nll_loss") and scores.dim() == labels.dim() + 1:
        classes = scores.shape[1]
        is_text = inputs is not None and inputs.dim() == 2 and inputs.shape[1] != 2 and not inputs.is_floating_point()
        if inputs is not None and is_text and labels.numel() == inputs[:, :-1].numel():
            inputs = inputs[:, :-1]  # The script has shifted its labels, and dropped the last position.
        if inputs is not None and is_text and inputs.numel() == labels.numel() and scores.dim() <= 3:
            _take_sequences(take, inputs, labels.reshape(inputs.shape), scores.movedim(1, -1))
        elif classes <= MOST_CLASSES and scores.dim() == 2:
            take("predicted", scores[:_ROWS].argmax(1))
    elif call.function.startswith("binary_cross_entropy") and labels.numel() == len(labels) == scores.numel():
        classes = 2
        take("predicted", scores[:_ROWS].reshape(-1) > (0 if call.function.endswith("logits") else 0.5))
    if labels.numel() == len(labels) and "tokens" not in read:
        take("labels", labels[:_ROWS].reshape(-1))
        if inputs is not None and inputs.dim() == 2 and len(inputs) == len(labels) and inputs.is_floating_point():
            edge = _FEATURES // 2
            columns = inputs[:_SEQUENCES]
            take(
                "features",
                columns if columns.shape[1] <= _FEATURES else torch.cat([columns[:, :edge], columns[:, -edge:]], 1),
            )
    width = 0 if inputs is None or not inputs.dim() else inputs.shape[-1]
    return (lambda: _facts({n: array(v).reshape(shapes[n]) for n, v in read.items()}, classes, width)) if read else None


def describe_tokens(tokens: Tensor, courier: Courier) -> Callable[[], Facts] | None:
    """The most frequent values of an input of token ids, with their shares."""
    values = readable(tokens)
    if values is None or values.dim() != 2 or values.is_floating_point() or min(values.shape) < 2:
        return None
    sample = courier.array(spread_sample(values).float())

    def facts() -> Facts:
        counts = collections.Counter(map(int, array(sample).tolist()))
        return {"frequent": [[token, count / len(array(sample))] for token, count in counts.most_common(3)]}

    return facts


def _take_sequences(take: Callable[[str, Tensor], None], tokens: Tensor, labels: Tensor, scores: Tensor) -> None:
    """Both axes are read, since either may be time."""
    take("tokens", tokens[:_SEQUENCES, :_ROWS])
    take("targets", labels[:_SEQUENCES, :_ROWS])
    scores = scores.unflatten(0, tokens.shape) if scores.dim() == 2 else scores
    if scores.shape[:2] != tokens.shape:
        return
    rows = max(min(_SEQUENCES, _ELEMENTS // (3 * scores.shape[2])), 4)
    for axis, (own_scores, own_labels) in enumerate([(scores.transpose(0, 1), labels.T), (scores, labels)]):
        if own_labels.shape[1] >= 4:
            # The last three positions. Only the very last one's answer is nowhere in the input.
            late, wanted = own_scores[:rows, -3:].float().log_softmax(-1), own_labels[:rows, -3:, None]
            losses = -late.gather(-1, wanted.clamp(0, late.shape[-1] - 1))
            take(f"opening{axis}", own_scores[:_SEQUENCES, 0, :_SCORES])
            take(f"losses{axis}", losses.where(wanted >= 0, torch.nan)[..., 0])


def _facts(read: dict[str, NDArray[Any]], classes: int, width: int) -> Facts:
    facts: Facts = {"classes": classes}
    with np.errstate(all="ignore"):
        if "tokens" in read:
            return facts | _of_sequences(read)
        labels = read.get("labels", np.empty(0))
        if "features" in read and len(column := _copied_columns(read["features"], labels[:_SEQUENCES])):
            place = int(column[0])
            facts["copied_column"] = place if place < _FEATURES // 2 else place + width - read["features"].shape[1]
        if "predicted" in read and len(labels) and (labels == labels.round()).all():
            valid = (labels >= 0) & (labels < classes)
            truths, guesses = (values[valid].astype(int).tolist() for values in (labels, read["predicted"]))
            pairs = collections.Counter(zip(truths, guesses))
            facts["pairs"] = [[*pair, count] for pair, count in pairs.items()]
            facts["equal_neighbours"] = float((labels[1:] == labels[:-1]).sum() / max(len(labels) - 1, 1))
    return facts


def _copied_columns(features: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """The features that are the label itself, on whatever scale."""
    features, labels = features.astype(np.float64) - features.mean(0), labels.astype(np.float64) - labels.mean()
    correlations = labels @ features / np.sqrt((labels @ labels) * np.square(features).sum(0))
    return np.flatnonzero(np.abs(correlations) > 0.99999) if len(labels) >= 16 else np.empty(0)


def _of_sequences(read: dict[str, NDArray[Any]]) -> Facts:
    """Which shift along which axis turns the input into the labels, if any does."""
    for axis in (1, 0):
        tokens, targets = (np.moveaxis(read[name], axis, 1) for name in ("tokens", "targets"))
        values, counts = np.unique(tokens, return_counts=True)
        for shift in (1, 0, 2):
            ahead, wanted = tokens[:, shift:], targets[:, : max(targets.shape[1] - shift, 0)]
            telling = (wanted >= 0) & (wanted != values[counts.argmax()])  # Padding matches at any shift.
            if telling.sum() >= 16 and (ahead == wanted)[telling].mean() > 0.97:
                losses = read.get(f"losses{axis}", np.empty((0, 3)))
                losses = losses[np.isfinite(losses).all(axis=1)]
                sums = {"last_loss": float(losses[:, 2].sum()), "earlier_loss": float(losses[:, :2].sum() / 2)}
                lookahead = _lookahead(tokens[:, 0], targets[:, 0], read.get(f"opening{axis}"))
                repeats = {"repeats_in_time": _repeated_pairs(tokens), "repeats_across": _repeated_pairs(tokens.T)}
                return {"shift": shift, "sequences": len(losses), **sums, "lookahead": lookahead, **repeats}
    return {}


def _lookahead(tokens: NDArray[Any], targets: NDArray[Any], scores: NDArray[Any] | None) -> float | None:
    """How far the first scores differ between sequences that begin alike. A causal model cannot tell those apart."""
    if scores is None:
        return None
    places = np.flatnonzero(targets[: len(scores)] >= 0)
    _, first, group = np.unique(tokens[places], return_index=True, return_inverse=True)
    if len(first) == len(places):
        return None
    return float(np.abs(scores[places] - scores[places[first[group]]]).max() / scores[places].std())


def _repeated_pairs(tokens: NDArray[Any]) -> float:
    """The share of neighbouring pairs that come again. In text it is much higher along a sequence than across."""
    left, right = tokens[:, :-1].astype(np.int64).ravel(), tokens[:, 1:].astype(np.int64).ravel()
    pairs = (left * (1 << 24) + right)[left != right]
    return 1 - len(np.unique(pairs)) / len(pairs) if len(pairs) else 0.0
