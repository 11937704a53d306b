"""The one table that all tracks are put in. Its labels are categories, since a run may have millions of steps."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from stepscope.compat.smdebug.profiler.profiler_constants import PYTHONTIMELINE_SUFFIX

STEP, FORWARD, BACKWARD = "Step:ModeKeys.", "Forward", "Backward(post-forward)"
UNKNOWN = -1

_LABEL = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    [
        *((name, _LABEL) for name in ("track", "name", "file", "node")),
        *((name, pa.int64()) for name in ("start", "end", "step", "train_step", "bytes")),
        *((name, pa.int32()) for name in ("pid", "tid", "worker_id")),
        ("num_workers", pa.int16()),
        ("pin_memory", pa.int8()),
    ]
)


def events(rows: pd.DataFrame, track: Any, name: Any, file: str = PYTHONTIMELINE_SUFFIX, **more: Any) -> pa.Table:
    """An event for each row. A column is given here, as one value or many; or else is that of the rows."""
    given = {"track": track, "name": name, "file": file, **more}
    columns = [_column(given.get(f.name, rows.get(f.name, UNKNOWN)), f.type, len(rows)) for f in SCHEMA]
    return pa.table(columns, schema=SCHEMA)


def _column(values: Any, kind: pa.DataType, length: int) -> pa.Array:
    if kind != _LABEL:
        return pa.array(np.broadcast_to(np.asarray(values, kind.to_pandas_dtype()), length))
    codes, labels = (np.zeros(length), [values]) if isinstance(values, str) else pd.factorize(values)
    return pa.DictionaryArray.from_arrays(np.asarray(codes, np.int32), pa.array(list(labels), pa.string()))
