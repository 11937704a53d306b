"""A run's times and system samples, by the names of smdebug's profiler. `docs/sagemaker-analysis.md` maps them."""

from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import (
    LocalAlgorithmMetricsReader,
    S3AlgorithmMetricsReader,
    TraceEvent,
)
from stepscope.compat.smdebug.profiler.metrics_reader_base import MetricsReaderBase
from stepscope.compat.smdebug.profiler.system_metrics_reader import LocalSystemMetricsReader, S3SystemMetricsReader

__all__ = [
    "LocalAlgorithmMetricsReader",
    "LocalSystemMetricsReader",
    "MetricsReaderBase",
    "S3AlgorithmMetricsReader",
    "S3SystemMetricsReader",
    "TraceEvent",
]
