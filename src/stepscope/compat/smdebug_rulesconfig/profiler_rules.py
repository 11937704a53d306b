"""The built-in rules on the machine and the step times. Each checks its parameters, and holds them for a request."""

from __future__ import annotations

import inspect
from typing import Any

_MINUTE_US = 60_000_000


class ProfilerRuleBase:
    _percentages: tuple[str, ...] = ()  # Every other number must be above 0.

    def __init__(self, **rule_parameters: Any) -> None:
        for key, value in rule_parameters.items():
            self._check(key, value)
        self.rule_name = type(self).__name__
        self.rule_parameters = {**rule_parameters, "rule_to_invoke": self.rule_name}

    def _check(self, key: str, value: Any) -> None:
        if key in self._percentages:
            if not 0 <= value <= 100:
                raise AssertionError(f"{key} must be a valid percentile!")
        elif not value > 0:
            raise AssertionError(f"{key} must be a positive integer!")


class BatchSize(ProfilerRuleBase):
    _percentages = ("cpu_threshold_p95", "gpu_threshold_p95", "gpu_memory_threshold_p95")

    def __init__(
        self,
        cpu_threshold_p95: float = 70,
        gpu_threshold_p95: float = 70,
        gpu_memory_threshold_p95: float = 70,
        patience: int = 1000,
        window: int = 500,
        scan_interval_us: int = _MINUTE_US,
    ) -> None:
        super().__init__(
            cpu_threshold_p95=cpu_threshold_p95,
            gpu_threshold_p95=gpu_threshold_p95,
            gpu_memory_threshold_p95=gpu_memory_threshold_p95,
            patience=patience,
            window=window,
            scan_interval_us=scan_interval_us,
        )


class CPUBottleneck(ProfilerRuleBase):
    _percentages = ("threshold", "gpu_threshold", "cpu_threshold")

    def __init__(
        self,
        threshold: float = 50,
        gpu_threshold: float = 10,
        cpu_threshold: float = 90,
        patience: int = 1000,
        scan_interval_us: int = _MINUTE_US,
    ) -> None:
        super().__init__(
            threshold=threshold,
            gpu_threshold=gpu_threshold,
            cpu_threshold=cpu_threshold,
            patience=patience,
            scan_interval_us=scan_interval_us,
        )


class Dataloader(ProfilerRuleBase):
    """Reached only through `ProfilerReport`."""

    def __init__(
        self, min_threshold: float = 70, max_threshold: float = 200, scan_interval_us: int = _MINUTE_US
    ) -> None:
        super().__init__(min_threshold=min_threshold, max_threshold=max_threshold, scan_interval_us=scan_interval_us)


class GPUMemoryIncrease(ProfilerRuleBase):
    def __init__(
        self, increase: float = 5, patience: int = 1000, window: int = 10, scan_interval_us: int = _MINUTE_US
    ) -> None:
        super().__init__(increase=increase, patience=patience, window=window, scan_interval_us=scan_interval_us)


class IOBottleneck(ProfilerRuleBase):
    _percentages = ("threshold", "gpu_threshold", "io_threshold")

    def __init__(
        self,
        threshold: float = 50,
        gpu_threshold: float = 10,
        io_threshold: float = 50,
        patience: int = 1000,
        scan_interval_us: int = _MINUTE_US,
    ) -> None:
        super().__init__(
            threshold=threshold,
            gpu_threshold=gpu_threshold,
            io_threshold=io_threshold,
            patience=patience,
            scan_interval_us=scan_interval_us,
        )


class LoadBalancing(ProfilerRuleBase):
    _percentages = ("threshold",)

    def __init__(self, threshold: float = 0.5, patience: int = 1000, scan_interval_us: int = _MINUTE_US) -> None:
        super().__init__(threshold=threshold, patience=patience, scan_interval_us=scan_interval_us)


class LowGPUUtilization(ProfilerRuleBase):
    _percentages = ("threshold_p95", "threshold_p5")

    def __init__(
        self,
        threshold_p95: float = 70,
        threshold_p5: float = 10,
        window: int = 500,
        patience: int = 1000,
        scan_interval_us: int = _MINUTE_US,
    ) -> None:
        super().__init__(
            threshold_p95=threshold_p95,
            threshold_p5=threshold_p5,
            window=window,
            patience=patience,
            scan_interval_us=scan_interval_us,
        )


class MaxInitializationTime(ProfilerRuleBase):
    def __init__(self, threshold: float = 20, scan_interval_us: int = _MINUTE_US) -> None:
        super().__init__(threshold=threshold, scan_interval_us=scan_interval_us)


class OverallSystemUsage(ProfilerRuleBase):
    def __init__(self, scan_interval_us: int = _MINUTE_US) -> None:
        super().__init__(scan_interval_us=scan_interval_us)


class StepOutlier(ProfilerRuleBase):
    def __init__(
        self, stddev: float = 3, mode: str | None = None, n_outliers: int = 10, scan_interval_us: int = _MINUTE_US
    ) -> None:
        super().__init__(stddev=stddev, mode=mode, n_outliers=n_outliers, scan_interval_us=scan_interval_us)

    def _check(self, key: str, value: Any) -> None:
        if key != "mode":
            super()._check(key, value)
        elif not (value is None or isinstance(value, str)):
            raise AssertionError("Mode must be a string if specified!")


PARTS_OF_REPORT: tuple[type[ProfilerRuleBase], ...] = (
    BatchSize,
    CPUBottleneck,
    Dataloader,
    GPUMemoryIncrease,
    IOBottleneck,
    LoadBalancing,
    LowGPUUtilization,
    MaxInitializationTime,
    OverallSystemUsage,
    StepOutlier,
)


class ProfilerReport(ProfilerRuleBase):
    """All the other rules, and the report. A parameter of one is given as in `CPUBottleneck_threshold=90`."""

    def __init__(self, **rule_parameters: Any) -> None:
        rule_parameters.pop("opt_out_telemetry", None)  # A later release has it. There is none to opt out of.
        super().__init__(**rule_parameters)

    def _check(self, key: str, value: Any) -> None:
        name, separator, parameter = key.lower().partition("_")
        if not separator:
            raise AssertionError(f"Key ({key}) does not follow naming scheme: <rule_name>_<parameter_name>")
        rule = next((rule for rule in PARTS_OF_REPORT if rule.__name__.lower() == name), None)
        if rule is None:
            names = [rule.__name__ for rule in PARTS_OF_REPORT]
            raise AssertionError(f"{name} is an invalid rule name! Accepted rule names (case insensitive) are: {names}")
        accepted = inspect.signature(rule).parameters
        if parameter not in accepted:
            raise TypeError(f"{rule.__name__} has no parameter {parameter!r}. It has: {', '.join(accepted)}.")
        try:
            rule(**{parameter: value})
        except TypeError:
            raise TypeError(f"{key} is {value!r}, but must be a number.") from None
