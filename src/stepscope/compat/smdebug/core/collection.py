"""Named groups of tensors, each with its own schedule and reductions."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from stepscope.compat.smdebug.core.reduction_config import ReductionConfig
from stepscope.compat.smdebug.core.save_config import SaveConfig
from stepscope.compat.smdebug.exceptions import SMDebugTypeError, SMDebugValueError


class CollectionKeys:
    DEFAULT = "default"
    ALL = "all"
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    LOSSES = "losses"
    BIASES = "biases"
    LAYERS = "layers"
    SM_METRICS = "sm_metrics"
    OPTIMIZER_VARIABLES = "optimizer_variables"
    TENSORFLOW_SUMMARIES = "tensorflow_summaries"
    METRICS = "metrics"
    HYPERPARAMETERS = "hyperparameters"
    PREDICTIONS = "predictions"
    LABELS = "labels"
    FEATURE_IMPORTANCE = "feature_importance"
    AVERAGE_SHAP = "average_shap"
    FULL_SHAP = "full_shap"
    TREES = "trees"


SCALAR_COLLECTIONS = {"losses", "metrics", "sm_metrics", "feature_importance", "average_shap"}


class Collection:
    """A tensor belongs to it if it is named, or if one of the regexes is found in its name."""

    def __init__(
        self,
        name: str,
        include_regex: list[str] | str | None = None,
        tensor_names: set[str] | list[str] | None = None,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfig | dict[Any, Any] | None = None,
        save_histogram: bool = True,
    ) -> None:
        self.name = name
        self.include_regex: list[str] = []
        self.include(include_regex or [])
        self.tensor_names = tensor_names
        self.reduction_config = reduction_config
        self.save_config = save_config
        self.save_histogram = save_histogram

    @property
    def tensor_names(self) -> set[str]:
        return self._tensor_names

    @tensor_names.setter
    def tensor_names(self, names: set[str] | list[str] | None) -> None:
        if names is not None and not isinstance(names, (set, list)):
            raise SMDebugTypeError(f"tensor_names is {names!r}, but must be a list or a set.")
        self._tensor_names = set(names or ())

    @property
    def reduction_config(self) -> ReductionConfig | None:
        return self._reduction_config

    @reduction_config.setter
    def reduction_config(self, config: ReductionConfig | None) -> None:
        if config is not None and not isinstance(config, ReductionConfig):
            raise SMDebugTypeError(f"reduction_config is {config!r}, but must be a ReductionConfig.")
        self._reduction_config = config

    @property
    def save_config(self) -> SaveConfig | None:
        return self._save_config

    @save_config.setter
    def save_config(self, config: SaveConfig | dict[Any, Any] | None) -> None:
        if config is not None and not isinstance(config, (SaveConfig, dict)):
            raise SMDebugTypeError(f"save_config is {config!r}, but must be a SaveConfig or a dict by mode.")
        self._save_config = SaveConfig(config) if isinstance(config, dict) else config

    def include(self, t: str | list[Any]) -> None:
        if isinstance(t, list):
            for each in t:
                self.include(each)
        elif isinstance(t, str):
            compiled(t)
            self.include_regex.append(t)
        else:
            raise SMDebugTypeError(f"cannot include {t!r}. Give a regex, or a list of them.")

    def has_tensor_name(self, tname: str) -> bool:
        return tname in self._tensor_names

    def add_tensor_name(self, tname: str) -> None:
        self._tensor_names.add(tname)

    def remove_tensor_name(self, tname: str) -> None:
        self._tensor_names.discard(tname)

    def _holds(self, name: str) -> bool:
        return name in self._tensor_names or any(re.search(regex, name) for regex in self.include_regex)

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "include_regex": self.include_regex,
            "tensor_names": sorted(self._tensor_names),
            "reduction_config": self.reduction_config and self.reduction_config.to_json_dict(),
            "save_config": self.save_config and self.save_config.to_json_dict(),
            "save_histogram": self.save_histogram,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> Collection:
        if not isinstance(params, Mapping) or not isinstance(params.get("name"), str):
            raise SMDebugValueError(f"a collection is {params!r:.80}, but must be a dict with a name.")
        return cls(
            params["name"],
            params.get("include_regex"),
            [str(name) for name in params.get("tensor_names", ())],
            ReductionConfig.from_dict(params.get("reduction_config")),
            SaveConfig.from_dict(params.get("save_config")),
            params.get("save_histogram", True),
        )

    @classmethod
    def from_json(cls, json_str: str) -> Collection:
        return cls.from_dict(json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        return self.to_json_dict() == other.to_json_dict() if isinstance(other, Collection) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<Collection {self.name!r}: {self.include_regex}, {len(self._tensor_names)} names>"


def compiled(regex: str) -> re.Pattern[str]:
    try:
        return re.compile(regex)
    except (re.error, OverflowError) as error:
        raise SMDebugValueError(f"{regex!r} is no regex ({error}). Escape it with re.escape().") from None
