"""What a predictor makes of the answer."""

from __future__ import annotations

import csv
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np

from stepscope.compat.sagemaker import payloads


class BaseDeserializer(ABC):
    @abstractmethod
    def deserialize(self, stream: BinaryIO, content_type: str) -> Any: ...

    @property
    @abstractmethod
    def ACCEPT(self) -> Sequence[str]: ...


class SimpleBaseDeserializer(BaseDeserializer):
    _usual: str | Sequence[str] = "*/*"

    def __init__(self, accept: str | Sequence[str] | None = None) -> None:
        self.accept = accept or self._usual

    @property
    def ACCEPT(self) -> Sequence[str]:
        return (self.accept,) if isinstance(self.accept, str) else self.accept


def _read(stream: BinaryIO) -> bytes:
    try:
        return stream.read()
    finally:
        stream.close()


class BytesDeserializer(SimpleBaseDeserializer):
    def deserialize(self, stream: BinaryIO, content_type: str) -> bytes:
        return _read(stream)


class StreamDeserializer(SimpleBaseDeserializer):
    def deserialize(self, stream: BinaryIO, content_type: str) -> tuple[BinaryIO, str]:
        return stream, content_type


class StringDeserializer(SimpleBaseDeserializer):
    def __init__(self, encoding: str = "UTF-8", accept: str | Sequence[str] = payloads.JSON) -> None:
        super().__init__(accept)
        self.encoding = encoding

    def deserialize(self, stream: BinaryIO, content_type: str) -> str:
        return _read(stream).decode(self.encoding)


class CSVDeserializer(SimpleBaseDeserializer):
    def __init__(self, encoding: str = "utf-8", accept: str | Sequence[str] = payloads.CSV) -> None:
        super().__init__(accept)
        self.encoding = encoding

    def deserialize(self, stream: BinaryIO, content_type: str) -> list[list[str]]:
        return list(csv.reader(io.StringIO(_read(stream).decode(self.encoding), newline="")))


class JSONDeserializer(SimpleBaseDeserializer):
    _usual = payloads.JSON

    def deserialize(self, stream: BinaryIO, content_type: str) -> Any:
        return json.loads(_read(stream))


class JSONLinesDeserializer(SimpleBaseDeserializer):
    _usual = "application/jsonlines"

    def deserialize(self, stream: BinaryIO, content_type: str) -> list[Any]:
        return [json.loads(line) for line in _read(stream).splitlines() if line.strip()]


class NumpyDeserializer(SimpleBaseDeserializer):
    """`dtype` applies to JSON and CSV. Nothing is unpickled, whatever `allow_pickle` says."""

    def __init__(
        self, dtype: Any = None, accept: str | Sequence[str] = payloads.NPY, allow_pickle: bool = False
    ) -> None:
        super().__init__(accept)
        self.dtype, self.allow_pickle = dtype, allow_pickle

    def deserialize(self, stream: BinaryIO, content_type: str) -> Any:
        if payloads.media_type(content_type) == payloads.NPZ:
            return np.load(io.BytesIO(_read(stream)), allow_pickle=False)
        return payloads.decode(_read(stream), content_type, self.dtype)


class TorchTensorDeserializer(SimpleBaseDeserializer):
    _usual = "tensor/pt"

    def deserialize(self, stream: BinaryIO, content_type: str = "tensor/pt") -> Any:
        return import_module("torch").from_numpy(payloads.decode(_read(stream), payloads.NPY))


class PandasDeserializer(SimpleBaseDeserializer):
    """The first line of CSV names the columns."""

    _usual = (payloads.CSV, payloads.JSON)

    def deserialize(self, stream: BinaryIO, content_type: str) -> Any:
        import pandas as pd

        kind, file = payloads.media_type(content_type), io.BytesIO(_read(stream))
        if kind not in self._usual:
            raise ValueError(f"cannot make a DataFrame of {content_type}, only of {' and '.join(self._usual)}.")
        return pd.read_csv(file) if kind == payloads.CSV else pd.read_json(file)
