"""Where the original has the trial of a profiled job."""

from stepscope.compat.smdebug.profiler.trial import ProfilerTrial

__all__ = ["ProfilerTrial"]
