"""What a predictor makes of the data that it sends."""

from __future__ import annotations

import csv
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from stepscope.compat.sagemaker import payloads


class BaseSerializer(ABC):
    @abstractmethod
    def serialize(self, data: Any) -> Any:
        """The request's body: bytes, a string or an open file."""

    @property
    @abstractmethod
    def CONTENT_TYPE(self) -> str: ...


class SimpleBaseSerializer(BaseSerializer):
    _usual = payloads.JSON

    def __init__(self, content_type: str | None = None) -> None:
        if not isinstance(content_type, (str, type(None))):
            raise ValueError(f"content_type is {content_type!r}, but must be a string, such as {self._usual!r}.")
        self.content_type = content_type or self._usual

    @property
    def CONTENT_TYPE(self) -> str:
        return self.content_type

    def _refusal(self, data: object, wanted: str) -> ValueError:
        return ValueError(f"{type(self).__name__} was given a {type(data).__name__}, but needs {wanted}.")


class IdentitySerializer(SimpleBaseSerializer):
    _usual = "application/octet-stream"

    def serialize(self, data: Any) -> Any:
        return data


class NumpySerializer(SimpleBaseSerializer):
    """`dtype` applies to lists. An array keeps its own."""

    def __init__(self, dtype: Any = None, content_type: str = payloads.NPY) -> None:
        super().__init__(content_type)
        self.dtype = dtype

    def serialize(self, data: Any) -> Any:
        if hasattr(data, "read"):
            return data.read()
        if (isinstance(data, list) and not data) or (isinstance(data, np.ndarray) and not data.size):
            raise ValueError("the array is empty, so there is nothing to send.")
        data = data.detach().cpu().numpy() if hasattr(data, "detach") else data
        return payloads.to_npy(data, self.dtype if isinstance(data, list) else None)


class TorchTensorSerializer(SimpleBaseSerializer):
    _usual = "tensor/pt"

    def serialize(self, data: Any) -> Any:
        if not hasattr(data, "detach"):
            raise self._refusal(data, "a torch.Tensor")
        return NumpySerializer().serialize(data)


class JSONSerializer(SimpleBaseSerializer):
    def serialize(self, data: Any) -> Any:
        return data.read() if hasattr(data, "read") else payloads.to_json(data)


class JSONLinesSerializer(SimpleBaseSerializer):
    _usual = "application/jsonlines"

    def serialize(self, data: Any) -> Any:
        if hasattr(data, "read") or isinstance(data, str):
            return data if isinstance(data, str) else data.read()
        if not isinstance(data, Iterable):
            raise self._refusal(data, "a value for each line")
        return "\n".join(map(payloads.to_json, data))


class CSVSerializer(SimpleBaseSerializer):
    """A list or an array of rows gives a line for each. A string is a line already."""

    _usual = payloads.CSV

    def serialize(self, data: Any) -> Any:
        if hasattr(data, "read"):
            return data.read()
        if hasattr(data, "to_csv") and data.ndim == 2:
            return data.to_csv(header=False, index=False)
        data = data.tolist() if hasattr(data, "detach") else data
        has_rows = isinstance(data, (list, np.ndarray)) and len(data) > 0 and hasattr(data[0], "__len__")
        return "\n".join(map(self._line, data if has_rows else [data]))

    def _line(self, row: Any) -> str:
        if isinstance(row, str):
            return row
        if not hasattr(row, "__len__"):
            raise self._refusal(row, "a list, an array or a string")
        cells, line = row.ravel() if isinstance(row, np.ndarray) else row, io.StringIO()
        if not len(cells):
            raise ValueError("a row is empty, so there is nothing to send.")
        csv.writer(line).writerow(cells)
        return line.getvalue().removesuffix("\r\n")


class StringSerializer(SimpleBaseSerializer):
    _usual = "text/plain"

    def serialize(self, data: Any) -> bytes:
        if not isinstance(data, str):
            raise self._refusal(data, "a string")
        return data.encode()


class LibSVMSerializer(SimpleBaseSerializer):
    _usual = "text/libsvm"

    def serialize(self, data: Any) -> Any:
        if not (isinstance(data, str) or hasattr(data, "read")):
            raise self._refusal(data, "a string or an open file")
        return data if isinstance(data, str) else data.read()


class DataSerializer(SimpleBaseSerializer):
    """A string is the path of the file to send."""

    _usual = "file-path/raw-bytes"

    def serialize(self, data: Any) -> bytes:
        data = data.get("data", data) if isinstance(data, dict) else data
        if isinstance(data, bytes):
            return data
        if not isinstance(data, (str, os.PathLike)):
            raise self._refusal(data, "a path or bytes")
        try:
            return Path(data).read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {data}: {error.strerror}. Check the path.") from None


class SparseMatrixSerializer(SimpleBaseSerializer):
    _usual = payloads.NPZ

    def serialize(self, data: Any) -> bytes:
        file = io.BytesIO()
        import_module("scipy.sparse").save_npz(file, data)  # Whoever has such a matrix has SciPy.
        return file.getvalue()
