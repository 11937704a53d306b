"""A run that `stepscope run` or `watch` recorded, under the names that smdebug would have given."""

from __future__ import annotations

import collections
import math
import re
import time
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from stepscope.compat.smdebug.trials.sources import Restart, Source, table_of, worker_name
from stepscope.format import tensor_file
from stepscope.format.errors import reason
from stepscope.format.hook_names import GRADIENT_PREFIX, SCALAR_PREFIX
from stepscope.format.tensor_file import TensorFile
from stepscope.probe.vault import STUCK_SECONDS
from stepscope.store.reader import Store
from stepscope.store.tables import Tables

_LOSS_CLASSES = {
    "binary_cross_entropy": "BCELoss", "binary_cross_entropy_with_logits": "BCEWithLogitsLoss", "ctc_loss": "CTCLoss",
    "kl_div": "KLDivLoss", "mse_loss": "MSELoss", "nll_loss": "NLLLoss", "poisson_nll_loss": "PoissonNLLLoss",
    "gaussian_nll_loss": "GaussianNLLLoss",
}  # fmt: skip
_PATH = re.compile(r"(.*?)((?:\[[^\]]*\])*)")

_Place = tuple[int, str, int]  # Attempt, mode and step, as the run has them.
_Fields = tuple[str, str, str, list[int], Any, Any, Any]  # Those of a `SavedRow`, from the name on.


class ProbedRun(Source):
    """Global steps count the first worker's steps and batches in their order. Attempts count on from each other."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._follower = store.follow(tables=("events", "steps", "scalars", "stats"))
        self._selections = store.manifest.settings.selections()
        self._first: str | None = None
        self._numbers: dict[_Place, tuple[int, str, int, bool]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._unended: dict[str, collections.deque[dict[str, Any]]] = collections.defaultdict(collections.deque)
        self._waiting: dict[tuple[str, _Place], list[_Fields]] = collections.defaultdict(list)
        self._ended: set[tuple[str, _Place]] = set()
        self._files: set[TensorFile] = set()
        self._latest_file: dict[tuple[str, int, str], int] = {}
        self._loss: str | None = None

    def new_rows(self) -> Iterator[pa.Table | Restart]:
        self._read_status()
        for new in self._follower.new_rows():
            self._take(new)
        files = tensor_file.list_files(self.store.folder) if self._selections else []
        for file in files:
            if file not in self._files:
                self._files.add(file)
                self._take_file(file)
        # A script's helpers may log too, but only a process that makes steps is waited for.
        self.workers = set(map(worker_name, self._unended))
        self.num_workers = max(len(self.workers), 1)
        self._first = self._first or min(self._unended, key=lambda w: (w[:4] == "proc", len(w), w), default=None)
        for worker, steps in self._unended.items():
            while steps and self._has_its_tensors(steps[0]):
                self._end(worker, steps.popleft())
        rows = []
        for key in [key for key in self._waiting if key in self._ended and key[1] in self._numbers]:
            rows += [(worker_name(key[0]), *self._numbers[key[1]], *fields) for fields in self._waiting.pop(key)]
        yield table_of(rows)

    def _has_its_tensors(self, row: dict[str, Any]) -> bool:
        """They are written by another thread than the step's row, and may come after it."""
        worker, mode, step = row["worker"], row["mode"], row["step"]
        if self.ended or not any(selection.is_due(worker, mode, step) for selection in self._selections):
            return True
        latest = self._latest_file.get((worker, row["attempt"], mode), -1)
        return bool(latest >= step or time.time() - row["time"] > STUCK_SECONDS)

    def _end(self, worker: str, row: dict[str, Any]) -> None:
        mode, place = row["mode"], _place(row)
        self._ended.add((worker, place))
        if worker == self._first:
            self._numbers[place] = len(self._numbers), mode, self._counts[mode], True
            self._counts[mode] += 1
        if row["loss"] is not None:
            self._loss = self._loss or "loss"
            self._waiting[worker, place].append((f"{self._loss}_output_0", "", "float64", [], row["loss"], None, None))

    def _take(self, new: Tables) -> None:
        for event in new.events("loss_call"):
            if self._loss is None and event.data.get("is_the_loss"):
                self._loss = loss_class_of(event.subject)
        if new.has("steps"):
            for row in new._arrow["steps"].select(["worker", "attempt", "mode", "step", "time", "loss"]).to_pylist():
                self._unended[row["worker"]].append(row)
        for row in new.rows("scalars"):
            if not row["name"].startswith("loss@"):
                fields = (SCALAR_PREFIX + row["name"], "", "float64", [1], row["value"], None, None)
                self._waiting[row["worker"], _place(row)].append(fields)
        for row in new._arrow["stats"].drop_columns("histogram").to_pylist() if new.has("stats") else ():
            if name := hook_name_of(row["kind"], row["model"], row["name"], row["call"]):
                waiting = self._waiting[row["worker"], _place(row)]
                waiting.append((name, "shape", row["dtype"], row["shape"], None, None, None))
                waiting += [(name, part, "float64", [], value, None, None) for part, value in _reductions(row).items()]

    def _take_file(self, file: TensorFile) -> None:
        self._latest_file[file.worker, file.attempt, file.mode] = file.step
        relative = f"tensors/{file.path.parent.name}/{file.path.name}"
        try:
            entries = self._header(relative)[0]
        except (OSError, ValueError) as error:
            self.store.damage[f"{relative} was skipped ({reason(error)})"] = None
            return
        for key, entry in entries.items():
            if name := hook_name_of(entry.kind, entry.model, entry.name, entry.call):
                fields = (name, "", entry.dtype, list(entry.shape), None, relative, key)
                self._waiting[file.worker, (file.attempt, file.mode, file.step)].append(fields)


def _place(row: dict[str, Any]) -> _Place:
    return row["attempt"], row["mode"], row["step"]


def loss_class_of(function: str) -> str:
    return _LOSS_CLASSES.get(function) or function.removesuffix("_loss").title().replace("_", "") + "Loss"


def hook_name_of(kind: str, model: str, name: str, call: int) -> str | None:
    """None for what smdebug has no name for, such as an update."""
    if kind in ("weight", "gradient"):
        return f"{GRADIENT_PREFIX * (kind == 'gradient')}{model}_{name}"
    if kind in ("prediction", "label"):
        return None if call else f"{loss_class_of(name.partition('@')[0])}_input_{int(kind == 'label')}"
    parts = _PATH.fullmatch(name)
    if kind not in ("input", "activation") or parts is None or name.endswith(("<input>", "<attention>")):
        return None
    path, inside, side = parts[1], parts[2], "input" if kind == "input" else "output"
    stem = model if path == side else path.removesuffix(".input") if kind == "input" else path
    if not inside or (not call and inside[1:-1].isdecimal()):
        return f"{stem}_{side}_{inside[1:-1] or call}"
    return f"{stem}{inside}_{side}_{call}"


def _reductions(row: dict[str, Any]) -> dict[str, float]:
    """Those that follow from the statistics. They are of the finite values, so the others are put back in."""
    if row["norm"] is None or row["nan"]:
        return dict.fromkeys(("min", "max", "abs_max", "mean", "sum", "l2", "abs_l2", "std", "variance"), math.nan)
    count, norm, mean = row["elements"], row["norm"], row["mean"]
    low, high = -math.inf if row["neg_inf"] else row["min"], math.inf if row["pos_inf"] else row["max"]
    if row["neg_inf"] or row["pos_inf"]:
        norm, mean = math.inf, low + high
    variance = max(norm * norm - count * mean * mean, 0.0) / (count - 1) if count > 1 and norm < math.inf else math.nan
    return {
        "min": low, "max": high, "abs_max": max(-low, high), "mean": mean, "sum": mean * count, "l2": norm,
        "abs_l2": norm, "std": math.sqrt(variance), "variance": variance,
    }  # fmt: skip
