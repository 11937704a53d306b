"""The `MXNet` estimator."""

from stepscope.compat.sagemaker.estimator import Framework


class MXNet(Framework):
    _framework = "mxnet"
