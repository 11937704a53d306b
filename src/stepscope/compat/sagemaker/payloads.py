"""Arrays as the bodies of requests and answers. Nothing here pickles or unpickles."""

from __future__ import annotations

import io
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

JSON, CSV, NPY, NPZ = "application/json", "text/csv", "application/x-npy", "application/x-npz"


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def decode(body: bytes | str, content_type: str, dtype: Any = None) -> NDArray[Any]:
    """`dtype` applies to JSON and CSV, which have none of their own."""
    kind, raw = media_type(content_type), body.encode() if isinstance(body, str) else body
    if kind == JSON:
        return np.array(json.loads(raw), dtype)
    if kind == CSV:
        return np.asarray(np.genfromtxt(io.StringIO(raw.decode()), dtype=dtype, delimiter=",", encoding="utf-8"))
    if kind != NPY:
        raise ValueError(f"cannot make an array of {content_type}, only of {NPY}, {JSON} and {CSV}.")
    try:
        return np.asarray(np.lib.format.read_array(io.BytesIO(raw), allow_pickle=False))
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise ValueError("the array holds Python objects, which are never unpickled. Send them as JSON.") from None
        raise ValueError(f"the body is no whole .npy file ({error}).") from None


def to_npy(value: Any, dtype: Any = None) -> bytes:
    array, file = np.asarray(value, dtype), io.BytesIO()
    if array.dtype.hasobject:
        raise ValueError(f"a .npy file could hold this {type(value).__name__} only as a pickle. Send it as JSON.")
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def to_json(value: Any) -> str:
    """Arrays and tensors become lists, however deep they lie."""
    return json.dumps(value, default=_listed)


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert it to lists, numbers and strings.")
    return value.tolist()


def to_csv(value: Any) -> str:
    array, file = np.atleast_1d(value), io.StringIO()
    if array.ndim > 2 or array.dtype.hasobject:
        raise ValueError(f"CSV cannot hold this {type(value).__name__} of shape {array.shape}. Ask for JSON.")
    np.savetxt(file, array, fmt="%s", delimiter=",")
    return file.getvalue()
