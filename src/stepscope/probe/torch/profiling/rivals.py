"""Knows when the script uses PyTorch's profiler itself. Two at once can crash the process."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from stepscope.probe.callsite import hide_frames
from stepscope.probe.replacements import Function, Replacements

_TOOL_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")  # Set by Nsight Systems and Compute.
_CALLS = {
    "torch.autograd.profiler": (("_prepare_profiler", "_enable_profiler"), "_disable_profiler"),
    "torch.autograd.profiler_legacy": (("_enable_profiler_legacy",), "_disable_profiler_legacy"),
}


class Rivals:
    def __init__(self) -> None:
        self.make_way: Callable[[], object] = lambda: None
        self.busy = False  # Also in a schedule's warm-up, which PyTorch has no flag for.

    def install(self, replacements: Replacements) -> None:
        for module, (starts, stop) in _CALLS.items():
            for name in (*starts, stop):
                replacements.wrap(importlib.import_module(module), name, self._noting(name != stop))

    def _noting(self, busy: bool) -> Callable[[Function], Function]:
        def wrap(original: Function) -> Function:
            def noting(*args: Any, **kwargs: Any) -> Any:
                self.busy = busy
                if busy:
                    self.make_way()
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    hide_frames(error)
                    raise

            return noting

        return wrap

    def present(self) -> str | None:
        if self.busy or torch.autograd.profiler._is_profiler_enabled:
            return "the script uses PyTorch's profiler itself"
        return "the script runs under Nsight" if any(map(os.environ.get, _TOOL_VARIABLES)) else None
