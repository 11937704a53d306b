"""Made-up rows, for testing rules, storage and views with no framework."""

import json
import time

import numpy as np

from stepscope.format import histogram, journal
from stepscope.format.layout import Manifest, create_run
from stepscope.format.processes import ProcessRecord
from stepscope.format.rows import TABLES, EventRow, SpanRow, StackRow, StatRow, StepRow
from stepscope.format.settings import Settings
from stepscope.rules.engine import Engine
from stepscope.rules.registry import configured_rules
from stepscope.store.schemas import from_frames
from stepscope.store.tables import Tables

_STEP = StepRow(
    "train", 0, 0, 0.0, "Net", "train.py:9", 1.0, False, 0.01, 1.0, None, False, 1, None,
    10.0, 1.0, 3.0, 4.0, 1.0, 0.0, 1.0, 0.0,
)  # fmt: skip
_STAT = StatRow(
    mode="train", step=0, model="Net", kind="gradient", name="fc.weight", call=0, position=0, layer_type="Linear",
    dtype="float32", shape=[10, 10], elements=100, exact=True, norm=1.0, mean=0.0, min=-1.0, max=1.0, nan=0, pos_inf=0,
    neg_inf=0, zero_share=0.0, histogram=np.zeros(histogram.BINS, np.uint16), units=0, active_units=None,
)  # fmt: skip


def step(number, loss=1.0, **columns):
    spoiled = loss is not None and not np.isfinite(loss)
    return _STEP._replace(**{"step": number, "train_step": number, "loss": loss, "non_finite": spoiled, **columns})


def steps(losses, **columns):
    return [step(number, float(loss), **columns) for number, loss in enumerate(losses)]


def evaluation(train_step, losses, source="train.py:20"):
    return [step(0, float(loss), mode="eval", train_step=train_step, source=source) for loss in losses]


def stat(number, **columns):
    return _STAT._replace(step=number, **columns)


def event(kind, number=0, subject="", where="train.py:9", **data):
    return EventRow(number, 0.0, kind, subject, where, json.dumps(data))


def span(kind, name, number=0, duration_ms=1.0, **columns):
    return SpanRow(0, number, kind, name, "main", 0.0, duration_ms)._replace(**columns)


def stack(function, where, ms=400.0, number=1, phase="other", **columns):
    frames = ["<module> (train.py:30)", f"{function} ({where})"]
    return StackRow(None, number, 0.0, "main", phase, ms, function, where, frames)._replace(**columns)


def by_table(rows):
    grouped = {table: [row for row in rows if isinstance(row, kind)] for table, kind in TABLES.items()}
    return {table: own for table, own in grouped.items() if own}


def tables(rows, worker="main", attempt=0):
    frames = journal.scan(journal.encode_frame(worker, attempt, by_table(rows))).frames
    return Tables({table: from_frames(table, frames) for table in TABLES})


def judge(*pieces, **settings):
    """The diagnosis of rows that arrive in these pieces."""
    engine = Engine(configured_rules(Settings(**settings)))
    for piece in pieces:
        engine.observe(piece if isinstance(piece, Tables) else tables(piece))
    assert not engine.failures
    return engine.diagnosis()


def fired(rows, **settings):
    return [(finding.rule, finding.severity) for finding in judge(rows, **settings).findings]


def stored_run(path, *flushes, name="train.py", command=("python", "train.py"), worker="main", **ending):
    """A finished run with one journal, of one frame for each list of rows."""
    folder = create_run(path, Manifest.new(name, command, Settings()))
    ProcessRecord("launcher", "launcher", ended=time.time() + 5, **(ending or {"exit_code": 0})).claim(folder)
    add_worker(folder, worker, *flushes)
    return folder


def add_worker(folder, worker, *flushes, attempt=0, role="worker"):
    ProcessRecord(role, worker, attempt, ended=time.time()).claim(folder)
    frames = [journal.encode_frame(worker, attempt, by_table(rows)) for rows in (*flushes, [])]
    path = folder.live / f"{journal.segment_name(worker, attempt, 0)}{journal.SUFFIX}"
    path.write_bytes(b"".join(frames))
    return path
