"""The programs. They import nothing of stepscope, and importing them declares them."""

from zoo.case import CASES
from zoo.cases import data, distributed, lookalikes, loop, numerics, optimisation

__all__ = ["CASES", "data", "distributed", "lookalikes", "loop", "numerics", "optimisation"]
