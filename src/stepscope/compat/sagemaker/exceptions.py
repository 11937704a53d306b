"""The errors of the SDK, and of the service behind it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any


class UnexpectedStatusException(ValueError):
    def __init__(self, message: str, allowed_statuses: Sequence[str] = (), actual_status: str = "") -> None:
        super().__init__(message)
        self.allowed_statuses = allowed_statuses
        self.actual_status = actual_status


class ClientError(Exception):
    """Stands in for botocore's where that is not installed."""

    def __init__(self, error_response: dict[str, Any], operation_name: str) -> None:
        super().__init__(error_response, operation_name)
        self.response = error_response
        self.operation_name = operation_name

    def __str__(self) -> str:
        error = self.response["Error"]
        return f"{self.operation_name} was refused ({error['Code']}): {error['Message']}"


@functools.cache
def client_error() -> type[ClientError]:
    try:
        from botocore.exceptions import ClientError as Original
    except ImportError:
        return ClientError
    kind: type[ClientError] = Original
    return kind


def refusal(operation: str, message: str, code: str = "ValidationException") -> Exception:
    return client_error()({"Error": {"Code": code, "Message": message}}, operation)
