"""What is saved of a tensor: its value, its shape, or numbers that it is reduced to."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepscope.compat.smdebug.exceptions import SMDebugValueError

ALLOWED_REDUCTIONS = ["min", "max", "mean", "std", "variance", "sum", "prod"]
ALLOWED_NORMS = ["l1", "l2"]


@dataclass(init=False)
class ReductionConfig:
    reductions: list[str]
    abs_reductions: list[str]
    norms: list[str]
    abs_norms: list[str]
    save_raw_tensor: bool
    save_shape: bool

    def __init__(
        self,
        reductions: list[str] | None = None,
        abs_reductions: list[str] | None = None,
        norms: list[str] | None = None,
        abs_norms: list[str] | None = None,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
    ) -> None:
        self.reductions = _among("reductions", reductions, ALLOWED_REDUCTIONS)
        self.abs_reductions = _among("abs_reductions", abs_reductions, ALLOWED_REDUCTIONS)
        self.norms = _among("norms", norms, ALLOWED_NORMS)
        self.abs_norms = _among("abs_norms", abs_norms, ALLOWED_NORMS)
        self.save_raw_tensor, self.save_shape = save_raw_tensor, save_shape
        for name in ("save_raw_tensor", "save_shape"):
            if not isinstance(getattr(self, name), bool):
                raise SMDebugValueError(f"{name} is {getattr(self, name)!r}, but must be a boolean.")

    def _parts(self) -> list[str]:
        """What it asks for, spelled as in the column `part` of the table `saved`."""
        plain, of_magnitudes = [*self.reductions, *self.norms], [*self.abs_reductions, *self.abs_norms]
        flags = [part for part, wanted in (("", self.save_raw_tensor), ("shape", self.save_shape)) if wanted]
        return [*flags, *plain, *(f"abs_{name}" for name in of_magnitudes)]

    def to_json_dict(self) -> dict[str, Any]:
        names = [part + "_norm" * (part[-2:] in ALLOWED_NORMS) for part in self._parts() if part not in ("", "shape")]
        return {"save_raw_tensor": self.save_raw_tensor, "reductions": ",".join(names), "save_shape": self.save_shape}

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(cls, params: Mapping[str, Any] | None) -> ReductionConfig | None:
        if params is None:
            return None
        if not isinstance(params, Mapping) or not isinstance(params.get("reductions", ""), str):
            raise SMDebugValueError(f'the reductions are {params!r}, but must be like {{"reductions": "min,l2_norm"}}.')
        lists: dict[str, Any] = {}
        for name in filter(None, map(str.strip, params.get("reductions", "").split(","))):
            field = "abs_" * name.startswith("abs_") + ("norms" if name.endswith("_norm") else "reductions")
            lists.setdefault(field, []).append(name.removeprefix("abs_").removesuffix("_norm"))
        return cls(**lists, **{name: params.get(name, False) for name in ("save_raw_tensor", "save_shape")})

    @classmethod
    def from_json(cls, json_str: str) -> ReductionConfig | None:
        return cls.from_dict(json.loads(json_str))


def _among(field: str, names: list[str] | None, allowed: list[str]) -> list[str]:
    if any(name not in allowed for name in names or ()):
        raise SMDebugValueError(f"{field} is {names!r}, but must be a list of some of: {', '.join(allowed)}.")
    return list(names or ())
