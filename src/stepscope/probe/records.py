"""What is gathered while a batch or a training step is under way."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stepscope.format.rows import PHASES
from stepscope.probe.summaries import Summary
from stepscope.probe.values import Number

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER, OURS = range(len(PHASES))


class Loss(NamedTuple):
    site: str | None
    value: Number
    divided: bool = False  # Already divided by the number of micro-batches, so the parts add up.


class Span:
    """A stretch of the loop. Its class attributes are the defaults, which keeps making one cheap."""

    model: str | None = None
    end = 0.0

    def __init__(self) -> None:
        self.seconds = [0.0] * len(PHASES)
        self.summaries: list[Summary] = []
        self.losses: list[Loss] = []  # One for each backward pass.
        self.facts: list[Callable[[int], None]] = []  # Called with the step number once the values are in.

    def absorb(self, other: Span) -> None:
        self.seconds = [mine + theirs for mine, theirs in zip(self.seconds, other.seconds)]
        self.summaries += other.summaries
        self.losses += other.losses
        self.facts += other.facts
        self.model = other.model or self.model


class Batch(Span):
    """The forward passes on one batch. Whether it was training shows only when a backward pass follows."""

    models: tuple[tuple[str, str], ...] = ()
    grad = False  # Some forward pass built a graph.
    training = False  # The train flag of the model that built it, or of the last one that ran.
    backward = False
    loss: Number | None = None  # As seen in the forward pass, which is all that evaluation has.
    loss_site: str | None = None
    source: str | None = None
    dataset_size: int | None = None
    marks: tuple[Callable[[], object], ...] = ()  # Weak references that die with the graph.

    def graph_is_alive(self) -> bool:
        return any(mark() is not None for mark in self.marks)


class Step(Span):
    """One update of the weights."""

    batches = 0
    updaters: tuple[int, ...] = ()  # The optimizers that stepped, by serial number.
    lr: Number | None = None
    loss_scale: Number | None = None
    skipped: Number = 0.0
    non_finite = False
    own_losses = 0  # How many of the losses are this step's, and not another optimizer's. 0 is all.
    norm_is_whole = True

    def __init__(self) -> None:
        super().__init__()
        self.norms: list[tuple[Number, Number | None]] = []  # Of some gradients, with their loss scale.
