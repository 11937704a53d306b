"""The built-in rules on tensors. Each function names one, and the collections that it needs saved."""

from __future__ import annotations

from typing import Any

Config = dict[str, Any]

_PATTERNS = {
    "relu_output": ".*relu_output",
    "relu_input": ".*relu_input",
    "input_image": ".*hybridsequential0_input_0",
    "input_sequence": ".*embedding0_input_0",
}


def _collection(name: str, **when: str) -> Config:
    pattern = {"include_regex": _PATTERNS[name]} if name in _PATTERNS else {}
    return {"CollectionName": name, "CollectionParameters": pattern | (when or {"save_interval": "500"})}


def _rule(name: str, *collections: Config) -> Config:
    rule = {"RuleConfigurationName": name, "RuleParameters": {"rule_to_invoke": name}}
    return {"DebugRuleConfiguration": rule, **({"CollectionConfigurations": list(collections)} if collections else {})}


def get_collection(collection_name: str) -> Config | None:
    """A collection that rules bring with them. For the two of ReLUs it is only the parameters, as in the original."""
    if collection_name in ("relu_output", "relu_input"):
        return dict(_collection(collection_name)["CollectionParameters"])
    if collection_name in ("weights", "gradients", "losses", "input_image", "input_sequence"):
        return _collection(collection_name)
    return None


def dead_relu() -> Config:
    return _rule("DeadRelu", _collection("relu_output"))


def exploding_tensor() -> Config:
    return _rule("ExplodingTensor")


def poor_weight_initialization() -> Config:
    return _rule("PoorWeightInitialization", _collection("relu_input"))


def saturated_activation() -> Config:
    return _rule("SaturatedActivation")


def vanishing_gradient() -> Config:
    return _rule("VanishingGradient", _collection("gradients"))


def weight_update_ratio() -> Config:
    return _rule("WeightUpdateRatio", _collection("weights"))


def all_zero() -> Config:
    return _rule("AllZero")


def class_imbalance() -> Config:
    return _rule("ClassImbalance")


def loss_not_decreasing() -> Config:
    return _rule("LossNotDecreasing", _collection("losses"))


def overfit() -> Config:
    return _rule("Overfit")


def overtraining() -> Config:
    return _rule("Overtraining")


def similar_across_runs() -> Config:
    return _rule("SimilarAcrossRuns")


def stalled_training_rule() -> Config:
    return _rule("StalledTrainingRule")


def tensor_variance() -> Config:
    return _rule("TensorVariance")


def unchanged_tensor() -> Config:
    return _rule("UnchangedTensor")


def check_input_images() -> Config:
    return _rule("CheckInputImages", _collection("input_image"))


def nlp_sequence_ratio() -> Config:
    return _rule("NLPSequenceRatio", _collection("input_sequence"))


def confusion() -> Config:
    return _rule("Confusion")


def feature_importance_overweight() -> Config:
    return _rule("FeatureImportanceOverweight", _collection("feature_importance"))


def tree_depth() -> Config:
    return _rule("TreeDepth")


def create_xgboost_report() -> Config:
    return _rule(
        "CreateXgboostReport",
        _collection("metrics", save_interval="5"),
        _collection("feature_importance", save_interval="5"),
        _collection("hyperparameters", save_steps="0"),
        _collection("predictions", save_interval="5"),
        _collection("labels", save_interval="5"),
    )
