"""The programs. They import nothing of stepscope, and importing them declares them."""

from zoo.case import CASES
from zoo.cases import data, delays, distributed, hangs, loaders, lookalikes, loop, memory, numerics, optimisation, speed

__all__ = [
    "CASES",
    "data",
    "delays",
    "distributed",
    "hangs",
    "loaders",
    "lookalikes",
    "loop",
    "memory",
    "numerics",
    "optimisation",
    "speed",
]
