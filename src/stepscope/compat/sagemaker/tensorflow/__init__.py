"""The estimator for TensorFlow."""

from stepscope.compat.sagemaker.tensorflow.estimator import TensorFlow

__all__ = ["TensorFlow"]
