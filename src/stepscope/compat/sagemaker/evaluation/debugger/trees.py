"""The rules on boosted trees. A job may ask for them, but nothing records XGBoost's tensors."""

from __future__ import annotations

from dataclasses import dataclass

from stepscope.compat.sagemaker.evaluation.condition import Condition
from stepscope.format.errors import StepscopeError
from stepscope.rules import Finding, parameter


@dataclass
class _OnTrees(Condition):
    def findings(self) -> list[Finding]:
        raise StepscopeError("it needs XGBoost's tensors, which stepscope does not record")


@dataclass
class FeatureImportanceOverweight(_OnTrees):
    threshold: float = parameter(0.8, "the share of the importance that the largest may hold", most=1)
    nfeatures: int = parameter(3, "how many those are", least=1)
    tensor_regex: str = parameter(".*feature_importance/weight", "the importances' names")


@dataclass
class TreeDepth(_OnTrees):
    depth: float = parameter(4.0, "the depth of a tree")


@dataclass
class CreateXgboostReport(_OnTrees):
    pass
