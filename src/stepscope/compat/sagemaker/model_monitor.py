"""Model Monitor is another product. Only the setting that `deploy` takes is here, so that a program runs on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class DataCaptureConfig:
    """`deploy` accepts it with a notice, and captures nothing."""

    enable_capture: bool
    sampling_percentage: int = 20
    destination_s3_uri: str | None = None
    kms_key_id: str | None = None
    capture_options: Sequence[str] | None = None
    csv_content_types: Sequence[str] | None = None
    json_content_types: Sequence[str] | None = None
    sagemaker_session: Any = None
