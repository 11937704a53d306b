"""A run's saved tensors, by smdebug's names and step numbers."""

from __future__ import annotations

import bisect
import os
import re
import time
import warnings
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from numpy.typing import NDArray

from stepscope.compat.smdebug.core.collection import Collection, compiled
from stepscope.compat.smdebug.core.locations import local_folder
from stepscope.compat.smdebug.core.logger import get_logger
from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.core.output import is_fed_by_this_thread
from stepscope.compat.smdebug.core.tensor import StepState, Tensor
from stepscope.compat.smdebug.exceptions import (
    NoMoreData,
    SMDebugTypeError,
    SMDebugValueError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailable,
)

if TYPE_CHECKING:
    from stepscope.compat.smdebug.trials.profiler_trial import ProfilerTrial

GLOBAL = ModeKeys.GLOBAL

_POLL_SECONDS = 0.2
_WARNINGS = 10


class _ModesOfSteps(Mapping[int, tuple[ModeKeys, int]]):
    def __init__(self, modes: Mapping[int, ModeKeys], mode_steps: Mapping[int, int]) -> None:
        self._modes, self._mode_steps = modes, mode_steps

    def __getitem__(self, step: int) -> tuple[ModeKeys, int]:
        return self._modes[step], self._mode_steps[step]

    def __iter__(self) -> Iterator[int]:
        return iter(self._modes)

    def __len__(self) -> int:
        return len(self._modes)


class Trial:
    """A live, finished or killed run: a hook's, one of `stepscope run`, or one that smdebug itself wrote."""

    def __init__(
        self,
        name: str,
        dirname: str | os.PathLike[str],
        range_steps: tuple[int | None, int | None] | None = None,
        parallel: bool = True,
        check: bool = False,
        index_mode: bool = True,
        cache: bool = False,
        timeout: float = 5.0,
    ) -> None:
        start, end = range_steps or (None, None)
        if not all(limit is None or (isinstance(limit, int) and limit >= 0) for limit in (start, end)):
            raise SMDebugValueError(f"range_steps is {range_steps!r}, but must be (start, end), each a step or None.")
        try:  # A training script may import this module where only NumPy is installed.
            from stepscope.compat.smdebug.trials.index import Index
            from stepscope.compat.smdebug.trials.opening import open_source
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"a trial needs {error.name}, which this interpreter lacks. Read runs where stepscope is installed.",
                name=error.name,
            ) from None
        self.name, self.range_steps, self.cache = name, range_steps, cache
        self.path = self.trial_dir = os.path.expanduser(dirname)
        self.logger = get_logger()
        self.dynamic_refresh = True
        self.loaded_all_steps = False  # Until the first query: programs loop `while not trial.loaded_all_steps`.
        self._source = open_source(local_folder(self.path, "read"), timeout)
        self._index = Index(self._source, (start, end))
        self._tensors: dict[str, Tensor] = {}
        self._waits = True
        self._warned = self._lookups = 0
        self.refresh_data()

    def __repr__(self) -> str:
        steps = len(self._index.listed[GLOBAL])
        return f"<{type(self).__name__} {self.path!r}: {steps:,} steps, {len(self._index.names):,} tensors>"

    def __eq__(self, other: object) -> bool:
        return (self.name, self.path) == (other.name, other.path) if isinstance(other, Trial) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.name, self.path))

    @property
    def num_workers(self) -> int:
        return self._source.num_workers

    @property
    def last_complete_step(self) -> int:
        return self._index.last_complete

    @property
    def _global_to_mode(self) -> Mapping[int, tuple[ModeKeys, int]]:
        """AWS's own examples read this and the next."""
        return _ModesOfSteps(self._index.modes, self._index.mode_steps)

    @property
    def _mode_to_global(self) -> Mapping[ModeKeys, Mapping[int, int]]:
        return self._index.globals

    def refresh_data(self) -> None:
        self._index.refresh()
        self._warn()

    def maybe_refresh(self, name: str | None = None) -> None:
        if self.dynamic_refresh and not self.loaded_all_steps:
            self.refresh_data()
            self.loaded_all_steps = self._source.ended

    def _warn(self) -> None:
        damage = self._source.store.damage
        if self._warned < min(len(damage), _WARNINGS + 1):
            notes = [*list(damage)[:_WARNINGS], "more is damaged. `stepscope report` lists it"]
            fresh, self._warned = notes[self._warned : len(damage)], len(damage)
            for note in fresh:
                warnings.warn(f"{self._source.store.folder}: {note}", stacklevel=4)

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        self.maybe_refresh()
        steps = self._index.listed[_checked(mode)]
        if show_incomplete_steps or self._source.ended:
            return list(steps)
        return [step for step in steps if self._is_complete(step, mode)]

    def _is_complete(self, step: int, mode: ModeKeys) -> bool:
        return self._source.ended or (self._index.global_step(mode, step) or 0) <= self._index.last_complete

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: ModeKeys = GLOBAL,
        regex: str | list[str] | None = None,
        collection: str | Collection | None = None,
    ) -> list[str]:
        if regex is not None and collection is not None:
            raise SMDebugValueError("tensor_names() was given both a regex and a collection. Give one.")
        if not isinstance(collection, (str, Collection, type(None))):
            raise SMDebugTypeError(f"collection is {collection!r}, but must be a name or a Collection.")
        self.maybe_refresh()
        index = self._index
        names: Iterable[str] = index.names
        if step is not None:
            number = index.global_step(_checked(mode), step)
            names = () if number is None else index.names_at([number])
        elif _checked(mode) is not GLOBAL:
            names = index.names_at(list(index.globals.get(mode, {}).values()))
        if collection is not None:
            found = self._source.manager.collections.get(collection if isinstance(collection, str) else collection.name)
            names = filter(found._holds, names) if found else ()
        if regex is not None:
            patterns = [compiled(each) for each in (regex if isinstance(regex, (list, tuple)) else [regex])]
            names = [name for name in names if any(pattern.search(name) for pattern in patterns)]
        return sorted(names)

    def has_tensor(self, tname: str) -> bool:
        if tname not in self._index.names:
            self.maybe_refresh()
        return tname in self._index.names

    def tensor(self, tname: str) -> Tensor:
        if not self.has_tensor(tname):
            raise TensorUnavailable(tname)
        if tname not in self._tensors:
            self._tensors[tname] = Tensor(tname, self, self.cache)
        return self._tensors[tname]

    def modes(self) -> KeysView[ModeKeys]:
        return self._index.globals.keys()

    def mode_modestep(self, global_step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        if global_step not in self._index.modes:
            self.maybe_refresh()
        index = self._index
        return (index.modes[global_step], index.mode_steps[global_step]) if global_step in index.modes else (None, None)

    def mode(self, global_step: int) -> ModeKeys | None:
        return self.mode_modestep(global_step)[0]

    def mode_step(self, global_step: int) -> int | None:
        return self.mode_modestep(global_step)[1]

    def global_step(self, mode: ModeKeys, mode_step: int) -> int | None:
        if self._index.global_step(_checked(mode), mode_step) is None:
            self.maybe_refresh()
        return self._index.global_step(mode, mode_step)

    def workers(self) -> list[str]:
        self.maybe_refresh()
        return sorted(self._source.workers)

    def collections(self) -> dict[str, Collection]:
        return {name: self.collection(name) for name in self._source.manager.collections}

    def collection(self, coll_name: str) -> Collection:
        collection = self._source.manager.get(coll_name)
        collection.tensor_names.update(list(filter(collection._holds, self._index.names)))
        return collection

    def has_passed_step(self, step: int, mode: ModeKeys = GLOBAL) -> StepState:
        if (state := self._state_of(step, _checked(mode))) is not StepState.NOT_YET_AVAILABLE:
            return state
        self.maybe_refresh()
        return self._state_of(step, mode)

    def _state_of(self, step: int, mode: ModeKeys) -> StepState:
        steps = self._index.listed[mode]
        place = bisect.bisect_left(steps, step)
        if place == len(steps):
            return StepState.UNAVAILABLE if self.loaded_all_steps else StepState.NOT_YET_AVAILABLE
        if not self._is_complete(steps[place], mode):
            return StepState.NOT_YET_AVAILABLE
        return StepState.AVAILABLE if steps[place] == step else StepState.UNAVAILABLE

    def wait_for_steps(self, required_steps: Iterable[int], mode: ModeKeys = GLOBAL) -> None:
        """Raises `StepUnavailable` for a step that was skipped, and `NoMoreData` for one that will never come."""
        for step in required_steps:
            while (state := self._state_of(step, _checked(mode))) is not StepState.AVAILABLE:
                steps = self._index.listed[mode]
                if state is StepState.UNAVAILABLE and steps and step < steps[-1]:
                    raise StepUnavailable(step, mode)
                self._wait_for(step, mode)

    def _wait_for(self, step: int, mode: ModeKeys) -> None:
        source, known = self._source, self.last_complete_step
        if not self.loaded_all_steps:
            if not self._waits and not source.ended:
                raise StepNotYetAvailable(step, mode)
            self.refresh_data()
            self.loaded_all_steps = source.ended
            if self.last_complete_step != known:
                return
        why = source.death or ("the training has ended" if source.ended else None)
        if is_fed_by_this_thread(source.store.folder):
            why = "this very thread has to train it. Call hook.close() first, or read from another process"
        limit = self.range_steps and self.range_steps[1]
        if limit is not None and step >= limit:
            why = f"range_steps ends at {limit}"
        if why is not None:
            raise NoMoreData(step, mode, max(self._index.listed[mode][-1:], default=-1), why)
        time.sleep(_POLL_SECONDS)

    def inputs(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._in_order(self.tensor_names(step=step, mode=mode, collection="inputs"), step, mode)

    def labels(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._in_order(self.tensor_names(step=step, mode=mode, regex="labels*"), step, mode)

    def predictions(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._in_order(self.tensor_names(step=step, mode=mode, regex="predictions*"), step, mode)

    def _in_order(self, names: list[str], step: int, mode: ModeKeys) -> list[NDArray[Any]]:
        names.sort(key=lambda name: int(suffix[1]) if (suffix := re.search(r"_(\d+)$", name)) else 0)
        return [self.tensor(name).value(step, mode) for name in names]


class LocalTrial(Trial):
    pass


class S3Trial(Trial):
    def __init__(self, name: str, bucket_name: str, prefix_name: str, **kwargs: Any) -> None:
        self.bucket_name, self.prefix_name = bucket_name, prefix_name
        super().__init__(name, f"s3://{bucket_name}/{prefix_name}", **kwargs)


@overload
def create_trial(
    path: str | os.PathLike[str], name: str | None = None, profiler: Literal[False] = False, **kwargs: Any
) -> Trial: ...
@overload
def create_trial(
    path: str | os.PathLike[str], name: str | None = None, *, profiler: Literal[True], **kwargs: Any
) -> ProfilerTrial: ...
def create_trial(
    path: str | os.PathLike[str],
    name: str | None = None,
    profiler: bool = False,
    output_dir: str = "/opt/ml/processing/outputs/",
    **kwargs: Any,
) -> Trial | ProfilerTrial:
    """Open a run. If there is none at `path` within `timeout` seconds, this raises `MissingCollectionFiles`.

    For the output of a training job it waits as long as the job is under way, unless `timeout` is 0.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise SMDebugTypeError(f"the path is {path!r}, but must be a run's folder.")
    path = os.fspath(path).strip()
    name = os.path.basename(path.rstrip("/")) if name is None else name
    if profiler:
        from stepscope.compat.smdebug.trials.profiler_trial import ProfilerTrial

        return ProfilerTrial(name, path, output_dir, kwargs.get("timeout", 5.0))
    if path.startswith("s3://"):
        bucket, _, prefix = path.removeprefix("s3://").partition("/")
        return S3Trial(name, bucket, prefix, **kwargs)
    return LocalTrial(name, path, **kwargs)


def _checked(mode: ModeKeys) -> ModeKeys:
    if not isinstance(mode, ModeKeys):
        raise SMDebugValueError(f"the mode is {mode!r}, but must be modes.TRAIN, EVAL, PREDICT or GLOBAL.")
    return mode
