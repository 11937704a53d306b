"""The estimator for XGBoost."""

from stepscope.compat.sagemaker.xgboost.estimator import XGBoost

__all__ = ["XGBoost"]
