"""The `PyTorch` estimator."""

from __future__ import annotations

from typing import Any

from stepscope.compat.sagemaker.container import decoded
from stepscope.compat.sagemaker.estimator import Framework
from stepscope.compat.sagemaker.pytorch.model import PyTorchModel
from stepscope.compat.sagemaker.stored_job import StoredJob


class PyTorch(Framework):
    _framework = "pytorch"

    def create_model(self, **options: Any) -> PyTorchModel:
        """By default the training script holds the handlers, as it was when the job began."""
        job = StoredJob(self._job().name)
        if (status := self._job().describe()["TrainingJobStatus"]) not in ("Completed", "Stopped"):
            raise ValueError(f"the job {job.name} is {status}, so it has no model to serve.")
        program = decoded(job.request()["HyperParameters"])["sagemaker_program"]
        entry_point = options.pop("entry_point", None) or program
        arguments: dict[str, Any] = {
            "role": self.role,
            "source_dir": str(job.code) if (job.code / entry_point).is_file() else None,
            "framework_version": self.framework_version,
            "py_version": self.py_version,
            "sagemaker_session": self.sagemaker_session,
            "python": self.python,
        }
        return PyTorchModel(self.model_data, entry_point=entry_point, **arguments | options)
