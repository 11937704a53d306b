"""The `XGBoost` estimator, which runs a script."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepscope.compat.sagemaker.estimator import Framework


class XGBoost(Framework):
    _framework = "xgboost"

    def __init__(
        self,
        entry_point: str,
        framework_version: str,
        source_dir: str | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        py_version: str = "py3",
        image_uri: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(entry_point, framework_version, py_version, source_dir, hyperparameters, image_uri, **options)

    def training_image_uri(self) -> str:
        return self.image_uri or f"sagemaker-xgboost:{self.framework_version}"
