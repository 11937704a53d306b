"""What an endpoint is asked to be. It reaches the front through a pipe, since its variables may hold secrets."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Plan:
    name: str
    python: str
    service: str  # The module whose `load(settings)` gives each worker its `answer(request)`.
    settings: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    workers: int = 1
    largest_bytes: int = 64 * 1024**2
    request_seconds: float = 60.0
    load_seconds: float = 600.0
