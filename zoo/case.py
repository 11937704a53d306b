"""How a case is declared.

A program returns a curve, usually its losses, which must fall if the program is healthy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

CASES = []


@dataclass(frozen=True)
class Case:
    id: str  # Cases with the same id are forms of one fault.
    program: Callable
    task: Callable | None = None
    causes: tuple[str, ...] = ()
    step: int | Callable = 0
    loop: bool = False
    ranks: int = 1

    @property
    def name(self):
        return f"{self.id} {self.program.__name__}" + (f"/{self.task.__name__}" if self.task else "")

    @property
    def group(self):
        return self.program.__module__.rpartition(".")[2]

    def run(self, faulty):
        task = [self.task()] if self.task else []
        return self.program(*task, faulty) if self.causes else self.program(*task)

    def first_occurrence(self, curve):
        return self.step(curve) if callable(self.step) else self.step


def fault(id, *causes, step=0, on=(None,), loop=False, ranks=1):
    """Declare `program(task, faulty)`, once for each task in `on`.

    `causes` are the rules that count as naming it. `step` is the training step, from 0, at which the fault first
    occurs, or a function of the curve where that depends on the seed.
    """

    def declare(program):
        CASES.extend(Case(id, program, task, causes, step, loop, ranks) for task in on)
        return program

    return declare


def lookalike(id, *, on=(None,), ranks=1):
    """Declare `program(task)`, which is healthy and resembles a fault."""
    return fault(id, on=on, ranks=ranks)


def first_non_finite(curve):
    return [math.isfinite(value) for value in curve].index(False)
