"""A PyTorch model to deploy, and its predictor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepscope.compat.sagemaker.deserializers import BaseDeserializer, NumpyDeserializer
from stepscope.compat.sagemaker.model import FrameworkModel
from stepscope.compat.sagemaker.predictor import Predictor
from stepscope.compat.sagemaker.serializers import BaseSerializer, NumpySerializer
from stepscope.compat.sagemaker.session import Session


class PyTorchPredictor(Predictor):
    """It sends and receives NumPy arrays, unless it is told otherwise."""

    def __init__(
        self,
        endpoint_name: str,
        sagemaker_session: Session | None = None,
        serializer: BaseSerializer | None = None,
        deserializer: BaseDeserializer | None = None,
        component_name: str | None = None,
    ) -> None:
        super().__init__(
            endpoint_name, sagemaker_session, serializer or NumpySerializer(), deserializer or NumpyDeserializer()
        )


class PyTorchModel(FrameworkModel):
    _defaults = f"{__package__}.default_handlers"
    _base_name = "pytorch-inference"

    def __init__(
        self,
        model_data: Any,
        role: str | None = None,
        entry_point: Any = None,
        framework_version: str | None = None,
        py_version: str | None = None,
        image_uri: str | None = None,
        predictor_cls: Callable[..., Any] | None = PyTorchPredictor,
        model_server_workers: int | None = None,
        **options: Any,
    ) -> None:
        self.framework_version, self.py_version = framework_version, py_version
        options |= {"framework_version": framework_version, "py_version": py_version}
        options |= {"predictor_cls": predictor_cls, "model_server_workers": model_server_workers}
        super().__init__(model_data, image_uri, role, entry_point, **options)
