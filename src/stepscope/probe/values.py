"""Values that an accelerator has yet to deliver."""

from __future__ import annotations

from typing import Any, Union

from numpy.typing import NDArray


class Later:
    """The place where an array will be once its copy to the host has arrived."""

    __slots__ = ("value",)
    value: NDArray[Any]


Number = Union[float, Later]
Array = Union[NDArray[Any], Later]


def number(value: Number) -> float:
    return float(value.value[0]) if isinstance(value, Later) else value


def array(value: Array) -> NDArray[Any]:
    return value.value if isinstance(value, Later) else value
