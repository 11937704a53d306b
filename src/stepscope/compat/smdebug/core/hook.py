"""What a hook does in any framework: count steps, decide what is due, and hand it to the run."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from stepscope.compat.smdebug.core import job, serving, singleton_utils
from stepscope.compat.smdebug.core.collection import Collection
from stepscope.compat.smdebug.core.collection_manager import CollectionManager
from stepscope.compat.smdebug.core.json_config import create_hook_from_json_config
from stepscope.compat.smdebug.core.locations import local_folder
from stepscope.compat.smdebug.core.logger import get_logger
from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.core.output import Output
from stepscope.compat.smdebug.core.reduction_config import ReductionConfig
from stepscope.compat.smdebug.core.reductions import get_numpy_reduction
from stepscope.compat.smdebug.core.save_config import SaveConfig
from stepscope.compat.smdebug.core.schedule import Plan, Schedule
from stepscope.compat.smdebug.core.spans import Item, Moment, Span
from stepscope.compat.smdebug.core.state_store import State, StateStore
from stepscope.compat.smdebug.core.tensorboard import TensorBoard
from stepscope.compat.smdebug.exceptions import SMDebugRuntimeError, SMDebugTypeError, SMDebugValueError
from stepscope.format.errors import reason
from stepscope.format.hook_names import SCALAR_PREFIX, Origin, Sampling, origin_of
from stepscope.format.tensor_file import Block
from stepscope.probe.callsite import user_line
from stepscope.probe.faults import contained
from stepscope.probe.summaries import Label, Summary
from stepscope.probe.values import Number

_Hook = TypeVar("_Hook", bound="BaseHook")

RECORDING = "the smdebug hook"

_WHOLE = Plan(("",), False, None)


class BaseHook:
    """It takes NumPy arrays. A framework's hook adds its own tensors, and calls `_begin_step`."""

    _manager: ClassVar[type[CollectionManager]] = CollectionManager
    _always_saved: ClassVar[tuple[str, ...]] = ("losses",)

    def __init__(
        self,
        out_dir: str | os.PathLike[str] | None = None,
        export_tensorboard: bool = False,
        tensorboard_dir: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
        reduction_config: ReductionConfig | None = None,
        save_config: object = None,
        include_regex: list[str] | str | None = None,
        include_collections: Sequence[Any] | None = None,
        save_all: bool = False,
        include_workers: str = "one",
    ) -> None:
        if not isinstance(out_dir, (str, os.PathLike)) or not os.fspath(out_dir):
            raise SMDebugRuntimeError(f"out_dir is {out_dir!r}, but must be the folder to record to.")
        out_dir = job.in_place_of(os.fspath(out_dir))
        folder = local_folder(out_dir, "record to")
        if reduction_config is not None and not isinstance(reduction_config, ReductionConfig):
            raise SMDebugTypeError(f"reduction_config is {reduction_config!r}, but must be a ReductionConfig.")
        self.out_dir = os.path.expanduser(out_dir)
        beside = os.path.join(self.out_dir, "tensorboard") if export_tensorboard else None
        self.tensorboard_dir = os.path.expanduser(tensorboard_dir) if tensorboard_dir else beside
        board = self.tensorboard_dir and local_folder(self.tensorboard_dir, "record to")
        self.dry_run, self.save_all, self.include_regex = dry_run, save_all, include_regex
        self.save_config = SaveConfig.parse(save_config)
        self.reduction_config = reduction_config or ReductionConfig(save_raw_tensor=True)
        self.collection_manager = self._manager()
        included = [*_flat(include_collections), *self._always_saved]
        for name, regex in (("default", include_regex), ("all", ".*" if save_all else None)):
            if regex is not None:
                self.collection_manager.get(name).include(regex)
                included.append(name)
        self.include_collections = list(dict.fromkeys(included))
        self.logger = get_logger()
        self.mode = ModeKeys.GLOBAL
        self._has_set_mode = False
        self._is_jobs = job.owns(folder)
        self.worker = self._get_worker_name()
        self.save_all_workers = include_workers == "all"

        self._states = StateStore.configured()
        last = self._states.latest() if self._states else None
        self.training_run = last.training_run + 1 if last else 0
        self.last_saved_step = last.last_saved_step if last else None
        self.step = last.step if last else -1
        self.mode_steps = {**(last.mode_steps if last else {}), ModeKeys.GLOBAL: self.step}

        rank, size = self._place()
        writers = size if self.save_all_workers else int(not rank)
        self._shared = serving.shared_steps(folder) if size == 1 else None
        with self._shared.joining(self) if self._shared else contextlib.nullcontext() as seat:
            self.worker = self.worker if seat is None else f"worker_{seat}"
            resumes, number = bool(last or self._shared), rank if size > 1 else seat
            self._output = Output(folder, self.worker, number, writers, resumes=resumes, is_jobs=self._is_jobs)
            self.faults = self._output.faults
            self._first_step = self.step + 1
            if size == 1:  # Ranks wait for their first step, since scripts clear the folder on every rank.
                self._open()
        self._states = None if rank else self._states
        self._board = TensorBoard(board, self.worker) if board else None
        self._schedule: Schedule | None = None
        self._span: Span | None = None
        self._moment: Moment | None = None
        self._is_due = False
        self._sampling = Sampling()
        self._indices: dict[tuple[str, str], int] = {}
        self._waiting_scalars: list[tuple[str, NDArray[Any], float]] = []
        self._waiting_tensors: dict[str, Any] = {}
        self._earlier_error = getattr(sys, "last_value", None)
        self._ends_at_exit = False
        self._end_at_exit()
        singleton_utils.set_hook(self)
        if self._is_jobs:
            job.adopt(self)

    @classmethod
    def create_from_json_file(cls: type[_Hook], json_file_path: str | None = None) -> _Hook:
        if (automatic := job.hand_over(cls, json_file_path)) is None:
            return create_hook_from_json_config(cls, json_file_path)
        singleton_utils.set_hook(automatic)
        return automatic

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.out_dir!r}, step {self.step}, {self.mode.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A hook is a thread and open files. An object that holds one is pickled with None in its place."""
        return getattr, (0, "hook", None)

    def __deepcopy__(self: _Hook, memo: object) -> _Hook:
        return self

    def set_mode(self, mode: ModeKeys) -> None:
        """It applies from the next step on."""
        if not isinstance(mode, ModeKeys):
            raise SMDebugValueError(f"the mode is {mode!r}, but must be modes.TRAIN, EVAL, PREDICT or GLOBAL.")
        self.mode, self._has_set_mode = mode, True
        self.mode_steps.setdefault(mode, -1)

    def get_collection(self, name: str, create: bool = True) -> Collection:
        return self.collection_manager.get(name, create)

    def get_collections(self) -> dict[str, Collection]:
        return self.collection_manager.get_collections()

    def add_collection(self, collection: Collection) -> None:
        if not isinstance(collection, Collection):
            raise SMDebugTypeError(f"add_collection() was given {collection!r:.60}, but needs a Collection.")
        self.collection_manager.add(collection)

    def save_scalar(self, name: str, value: Any, sm_metric: bool = False, timestamp: float | None = None) -> None:
        """Keep a number as `scalar/<name>`, under the step that is under way, whatever the schedule says."""
        array = self._make_numpy_array(value)
        if array.size != 1 or array.dtype.kind == "O":
            raise SMDebugTypeError(f"the scalar {name!r} is {value!r:.60}, but must be one number.")
        if self._output.writes and not self.dry_run:
            self._waiting_scalars.append((name, array.copy(), timestamp or time.time()))
            self._end_at_exit()
            if self._moment is not None:
                self._save_scalars()

    def save_tensor(self, tensor_name: str, tensor_value: Any, collections_to_write: Any = "default") -> None:
        """Keep a value whole, with the next layer output or gradient of a step that is saved."""
        try:
            value = self._snapshot(tensor_value)
        except (TypeError, ValueError, RuntimeError) as error:
            self.faults.warn("save tensor", f"save_tensor() leaves {tensor_name!r} out ({reason(error)}).")
            return
        for name in _flat(collections_to_write):
            collection = self.get_collection(name)
            if not collection.has_tensor_name(tensor_name):
                collection.add_tensor_name(tensor_name)
                self._output.declare(name, {"name": name, "tensor_names": [tensor_name]})
        if self._output.writes and not self.dry_run:
            self._waiting_tensors[tensor_name] = value
            self._end_at_exit()

    def record_trace_events(
        self, timestamp: float, training_phase: str = "", op_name: str = "", phase: str = "X", duration: float = 1,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        """smdebug keeps these only while its own profiler is on, and here that is never."""

    def close(self) -> None:
        """Write the last step and end the run. A later step takes the run up again."""
        self._cleanup()

    def _cleanup(self) -> None:
        self._close(None)

    def _get_worker_name(self) -> str:
        return f"worker_{self._place()[0]}"

    def _get_num_workers(self) -> int:
        return self._place()[1]

    def _place(self) -> tuple[int, int]:
        return job.among_hosts(*self._rank_and_size()) if self._is_jobs else self._rank_and_size()

    def _write_inputs(self, name: str, inputs: object) -> None:
        if self._is_due:
            self._write(name, "input", inputs)

    def _write_outputs(self, name: str, outputs: object) -> None:
        if self._is_due or (self._moment is not None and self._prepared().is_loss(name)):
            self._write(name, "output", outputs)

    @contained(RECORDING)
    def _write(self, stem: str, side: str, values: object) -> None:
        assert self._span is not None
        tensors = self._tensors_in(values, side)
        first = self._indices.get((stem, side), 0)
        self._indices[stem, side] = first + len(tensors)
        if side == "output" and tensors and self._prepared().is_loss(stem):
            span, loss = self._span, self._mean(tensors[0])
            if loss is not None:
                span.losses[stem] = [*span.losses.pop(stem, ()), loss]
                span.source, span.loss_end = span.source or user_line(), time.perf_counter()
        for index, tensor in enumerate(tensors, first):
            self._save_for_tensor(f"{stem}_{side}_{index}", tensor)

    def _save_for_tensor(self, tensor_name: str, tensor_value: Any) -> None:
        if self._is_due and (plan := self._prepared().plan(tensor_name)):
            self._save(tensor_name, tensor_value, plan)

    def _save(self, name: str, value: Any, plan: Plan, kind: str | None = None) -> None:
        """One tensor that cannot be saved must not cost the others."""
        span, moment, started = self._span, self._moment, time.perf_counter()
        assert span is not None and moment is not None
        try:
            dtype, shape = self._describe(value)
            elements = math.prod(shape)
            if elements:
                origin = Origin(kind, span.model or "", name) if kind else origin_of(name, span.model or "")
                self._save_parts(name, value, plan.parts, origin, Item(dtype, shape))
                if self._board is not None and plan.is_scalar and elements == 1:
                    self._board.scalar(moment.mode.name, moment.step, name, self._make_numpy_array(value).item())
                if self._board is not None and plan.histogram is not None:
                    tag = f"{plan.histogram}/{name}"
                    self._board.histogram(moment.mode.name, moment.step, tag, self._make_numpy_array(value))
        except Exception as error:
            self._output.recorder.missed("some saved tensors", f"they cannot be read, as {name!r} ({reason(error)})")
            self.faults.warn("tensor", f"cannot save {name!r} ({reason(error)}). Training goes on.", error)
        span.ours += time.perf_counter() - started

    def _save_parts(self, name: str, value: Any, parts: Sequence[str], origin: Origin, item: Item) -> None:
        span, moment = self._span, self._moment
        assert span is not None and moment is not None
        whole = "" in parts
        if whole and origin.kind in ("loss", "scalar", "custom") and self._fits_a_float(value, item):
            moment.items[name, ""], whole = item._replace(value=self._mean(value)), False
        label, measure = self._label(origin) if span.sampled else (Label(origin.model, origin.name, 0, ""), False)
        if (whole or measure) and (summary := self._summarise(origin.kind, label, value, measure, whole)):
            summary.call = origin.call
            if summary.whole:
                moment.items[name, ""] = Item(summary.dtype, item.shape, None, summary)
            if summary.totals is not None:
                span.measured.append(summary)
        for part in parts:
            if part == "shape":
                moment.items[name, part] = item
            elif part:
                dtype, reduced = self._reduce(value, part.removeprefix("abs_"), part.startswith("abs_"))
                moment.items[name, part] = Item(dtype, [], reduced)

    def _fits_a_float(self, value: Any, item: Item) -> bool:
        if math.prod(item.shape) != 1 or not item.dtype.startswith(("float", "bfloat", "int", "uint", "bool")):
            return False
        return "float" in item.dtype or abs(self._make_numpy_array(value).item()) < 2**53

    @contained(RECORDING)
    def _save_scalars(self) -> None:
        assert self._span is not None and self._moment is not None
        waiting, self._waiting_scalars = self._waiting_scalars, []
        for name, array, when in waiting:
            self._save(SCALAR_PREFIX + name, array, _WHOLE, "scalar")
            if array.dtype.kind in "fiub":
                self._span.scalars.append((float(when), name, float(array.item())))
                if self._board is not None:
                    self._board.scalar(
                        self._moment.mode.name, self._moment.step, SCALAR_PREFIX + name, array.item(), when
                    )

    def _save_custom_tensors_post_step(self) -> None:
        while self._waiting_tensors and self._moment is not None:
            self._save(*self._waiting_tensors.popitem(), _WHOLE, "custom")

    def _prepared(self) -> Schedule:
        if self._schedule is None:
            self._prepare_collections()
            self._schedule = Schedule(self)
            for name, collection in self.get_collections().items():
                self._output.declare(name, collection.to_json_dict())
        return self._schedule

    def _prepare_collections(self) -> None:
        """The last chance to change the collections."""

    def _pass_over_step(self) -> bool:
        """If nothing is due at the next step, only count it: it gets no row, and not even its loss is read."""
        if self._output.writes and self._prepared().begin(self.mode, self.mode_steps.get(self.mode, -1) + 1):
            return False
        if self._states is not None:
            self._note_state()
        self._count_step()
        self._is_due, self._moment = False, None
        if self._span is not None:
            self._publish()
        return True

    @contained(RECORDING)
    def _begin_step(self, model: str, trains: bool, is_loss: bool) -> None:
        """A registered loss makes a step for smdebug, but for the run it is part of its model's."""
        started, span = time.perf_counter(), self._span
        if self._states is not None:
            self._note_state()
        if self._shared is None:
            self._count_step()
        else:
            self._shared.count_step(self)
        self._indices.clear()
        self._is_due, self._moment = False, None
        if span is None or not is_loss or span.backward_end or span.named is not self.mode:
            self._publish()
            span = Span(model, self.mode, trains)
            span.start = started
        if self._output.writes:
            self._end_at_exit()
            self._output.thread = threading.get_ident()
            mode_step = self.mode_steps[self.mode]
            self._is_due = self._prepared().begin(self.mode, mode_step) and not self.dry_run
            self._span, self._moment = span, Moment(self.step, self.mode, mode_step, self._is_due)
            if self._is_due and not span.moments and span.mode == "train":
                span.sampled = self._sampling.takes(mode_step)
            span.moments.append(self._moment)
            span.ours += time.perf_counter() - started
            if self._waiting_scalars:
                self._save_scalars()

    def _count_step(self) -> None:
        self.step += 1
        self.mode_steps[self.mode] = self.mode_steps.get(self.mode, -1) + 1
        self.mode_steps[ModeKeys.GLOBAL] = self.step

    @contained(RECORDING)
    def _end_step(self) -> None:
        """Hand the step over now, rather than when the next begins."""
        if self._is_due:
            self._save_custom_tensors_post_step()
        elif self._moment is not None:
            self._waiting_tensors.clear()  # They were this step's, and it is not saved.
        self._is_due, self._moment = False, None
        self._publish()
        self._when_delivered(lambda: None, True)

    @contained("keeping the step numbers beside checkpoints")
    def _note_state(self) -> None:
        assert self._states is not None
        self._states.note_if_checkpointed(
            State(self.training_run, self.last_saved_step, self.step, dict(self.mode_steps))
        )

    @contained(RECORDING)
    def _open(self) -> None:
        if self._output.writes and not self._output.is_open:
            self._output.open(self._first_step)

    def _publish(self) -> None:
        span, self._span = self._span, None
        if span is not None:
            span.end, span.ended_at = time.perf_counter(), time.time()
            self._open()
            self._when_delivered(lambda: self._hand_over(span), any(moment.items for moment in span.moments))
            if self._board is not None:
                self._flush_board()

    @contained(RECORDING)
    def _hand_over(self, span: Span) -> None:
        self._output.publish(span)

    @contained("TensorBoard output")
    def _flush_board(self) -> None:
        board, self._board = self._board, None
        if board is not None:
            board.flush()
            self._board = board

    def _end_at_exit(self) -> None:
        if not self._ends_at_exit:
            self._ends_at_exit = True
            atexit.register(self._exit)
            # A forked child of multiprocessing leaves through os._exit, which runs only that module's finalizers.
            finalizers = sys.modules.get("multiprocessing.util")
            if finalizers is not None and sys.modules["multiprocessing"].parent_process() is not None:
                finalizers.Finalize(None, lambda: self._close(sys.exc_info()[1]), exitpriority=-100)

    def _exit(self) -> None:
        error = getattr(sys, "last_value", None)
        self._close(None if error is self._earlier_error else error)

    def _close(self, error: BaseException | None) -> None:
        if not self._ends_at_exit:
            return
        self._ends_at_exit = False
        atexit.unregister(self._exit)
        if self._output.writes and not self._output.is_deleted():
            self._finish()
        self._span, self._moment, self._is_due, self._first_step = None, None, False, max(self.step, 0) + 1
        try:
            self._output.close(None if isinstance(error, SystemExit) and not error.code else error)
        except Exception as fault:
            self.faults.disable("the end of the run", fault)

    @contained(RECORDING)
    def _finish(self) -> None:
        """What still waits for a step goes to the last one, or to the next if the last has that name already."""
        self._prepared()
        if self._moment is None and (self._waiting_scalars or self._waiting_tensors):
            self._span = Span(None, self.mode, True)
            self._moment = Moment(max(self.step, 0), self.mode, max(self.mode_steps.get(self.mode, 0), 0), True)
            self._span.moments.append(self._moment)
            self._save_scalars()
        last = self._moment
        if last is not None and self._span is not None:
            last.due = last.due or bool(last.items)
            if any((name, "") in last.items for name in self._waiting_tensors):
                self._moment = Moment(last.step + 1, last.mode, last.mode_step + 1, False)
                self._span.moments.append(self._moment)
            self._save_custom_tensors_post_step()
        self._open()
        self._publish()
        self._when_delivered(lambda: None, True)

    # What a framework overrides.

    def _rank_and_size(self) -> tuple[int, int]:
        """A launcher's variables tell, even before the script has joined its process group."""
        rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
        return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) else (0, 1)

    def _when_delivered(self, action: Callable[[], object], urgent: bool) -> None:
        action()

    def _tensors_in(self, values: object, side: str) -> list[Any]:
        return [self._make_numpy_array(values)]

    def _label(self, origin: Origin) -> tuple[Label, bool]:
        """A tensor's place in its model, and whether it gets statistics."""
        return Label(origin.model, origin.name, 0, ""), False

    @staticmethod
    def _make_numpy_array(tensor_value: Any) -> NDArray[Any]:
        return np.array([tensor_value]) if np.isscalar(tensor_value) else np.asarray(tensor_value)

    def _snapshot(self, value: Any) -> Any:
        array = np.array(self._make_numpy_array(value), order="C")
        if array.dtype.kind not in "fiubcU":
            raise TypeError(f"a {type(value).__name__} is no tensor, array, list or number")
        return array.astype(array.dtype.newbyteorder("<"), copy=False)

    def _describe(self, value: Any) -> tuple[str, list[int]]:
        return str(value.dtype), list(value.shape)

    def _mean(self, value: Any) -> Number | None:
        return float(np.mean(value, dtype=np.float64))

    def _reduce(self, value: Any, reduction: str, magnitudes: bool) -> tuple[str, Number]:
        reduced = get_numpy_reduction(reduction, np.ravel(value), magnitudes)
        return str(reduced.dtype), float(reduced)

    def _summarise(self, kind: str, label: Label, value: Any, measure: bool, copy: bool) -> Summary | None:
        summary = Summary(kind, label, str(value.dtype), value.shape, value.size)
        if copy:
            summary.whole = (Block(summary.dtype, value.shape, np.array(value, order="C").reshape(-1).view(np.uint8)),)
        return summary


def _flat(names: object) -> list[str]:
    if isinstance(names, (list, tuple, set)):
        return [name for each in names for name in _flat(each)]
    return [] if names is None else [getattr(names, "name", str(names))]
