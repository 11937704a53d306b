"""The last argument of a handler that asks for one. It has the names of TorchServe's context."""

from __future__ import annotations

import re
import uuid
from typing import Any

import stepscope

_SET_BY_THE_SERVER = ("connection", "content-length", "transfer-encoding")


class Context:
    """A request is always a batch of one, so `idx` is 0."""

    def __init__(self, model_name: str, model_dir: str, gpu_id: int | None) -> None:
        self.model_name = model_name
        self.system_properties: dict[str, Any] = {
            "model_dir": model_dir,
            "gpu_id": gpu_id,
            "batch_size": 1,
            "server_name": "stepscope",
            "server_version": stepscope.__version__,
        }
        self.request_processor = [self]
        self.begin({})

    def begin(self, headers: dict[str, str]) -> None:
        self.request_ids = {0: str(uuid.uuid4())}
        self.status = 200
        self.response_headers: dict[str, str] = {}
        self._headers: dict[str, str] = _Headers(headers)

    def get_request_id(self, idx: int = 0) -> str:
        return self.request_ids[idx]

    def get_all_request_header(self, idx: int = 0) -> dict[str, str]:
        return self._headers

    def get_request_header(self, idx: int, key: str) -> str | None:
        return self._headers.get(key)

    def get_request_properties(self) -> dict[str, str]:
        return self._headers

    def get_request_property(self, key: str) -> str | None:
        return self._headers.get(key)

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if not isinstance(code, int) or not 200 <= code < 600:
            raise ValueError(f"the status is {code!r}, but must be a number from 200 to 599.")
        self.status = int(code)

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def set_response_header(self, idx: int, key: str, value: object) -> None:
        if not re.fullmatch(r"[\w.-]+", key, re.ASCII) or not re.fullmatch(r"[ -~]*", str(value)):
            raise ValueError(f"{key!r}: {value!r:.60} cannot be a header. Use one line of ASCII.")
        if key.lower() not in _SET_BY_THE_SERVER:
            self.response_headers[key.lower()] = str(value).strip()


class _Headers(dict[str, str]):
    """The server hands the names over in lower case, and handlers spell them in any."""

    def __getitem__(self, key: str) -> str:
        return super().__getitem__(key.lower())

    def __contains__(self, key: object) -> bool:
        return super().__contains__(str(key).lower())

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key.lower(), default)
