"""The `TensorFlow` estimator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepscope.compat.sagemaker.container import ROOT
from stepscope.compat.sagemaker.distribution import enabled
from stepscope.compat.sagemaker.estimator import Framework
from stepscope.jobs import storage


class TensorFlow(Framework):
    _framework = "tensorflow"

    def __init__(
        self,
        py_version: str | None = None,
        framework_version: str | None = None,
        model_dir: str | bool | None = None,
        image_uri: str | None = None,
        distribution: Mapping[str, Any] | None = None,
        *,
        entry_point: str,
        **options: Any,
    ) -> None:
        super().__init__(
            entry_point, framework_version, py_version, image_uri=image_uri, distribution=distribution, **options
        )
        self.model_dir = model_dir

    def _reserve(self, name: str, program: str) -> dict[str, Any]:
        values = super()._reserve(name, program)
        if self.model_dir is False:
            return values
        usual = storage.join(str(self.output_path), name, "model")
        return values | {
            "model_dir": self.model_dir or (f"{ROOT}/model" if "mpi" in enabled(self.distribution) else usual)
        }
