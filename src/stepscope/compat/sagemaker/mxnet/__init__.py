"""The estimator for MXNet."""

from stepscope.compat.sagemaker.mxnet.estimator import MXNet

__all__ = ["MXNet"]
