"""SageMaker's profiler rules follow their documented conditions, on made-up rows."""

import json

import pytest
from support.job_rules import entry, evaluated, request
from support.rows import event, span, step

from stepscope.compat.sagemaker.evaluation.profiler.figures import Distribution
from stepscope.format.rows import SystemRow


def sample(number, gpus=(95.0,), memory=80.0, cores=(50.0, 50.0), io=0.0, own=1.0):
    return SystemRow(
        1000 + number / 2, "here", sum(cores) / len(cores), list(cores), io, core_io_wait_percent=[io, 0.0],
        memory_used_bytes=1.0, memory_limit_bytes=4.0, network_received_bytes_per_s=5.0,
        gpu_index=list(range(len(gpus))), gpu_percent=list(gpus), gpu_memory_used_bytes=[memory] * len(gpus),
        gpu_memory_total_bytes=[100.0] * len(gpus), gpu_job_memory_bytes=[1.0, *[own] * (len(gpus) - 1)],
    )  # fmt: skip


def samples(count=40, first=0, **columns):
    return [sample(number, **columns) for number in range(first, first + count)]


def judged(rule, rows, circumstances=None, **parameters):
    rule, verdict = evaluated(request(profiler=[entry(rule, **parameters)]), rows, **(circumstances or {}))
    return verdict, json.loads(json.dumps(rule.reports()))


STARVED = {"gpus": (2.0,), "cores": (100.0, 0.0)}


@pytest.mark.parametrize(
    ("rule", "faulty", "near_miss"),
    [
        ("BatchSize", samples(gpus=(40.0,), memory=20.0), samples(gpus=(40.0,))),
        ("CPUBottleneck", samples(21, **STARVED) + samples(19, 21), samples(20, **STARVED) + samples(20, 20)),
        ("IOBottleneck", samples(gpus=(2.0,), io=60.0), samples(io=60.0)),
        ("GPUMemoryIncrease", samples(30, memory=74.0) + samples(10, 30), samples(9, memory=0.0) + samples(31, 9)),
        ("LoadBalancing", samples(gpus=(95.0, 20.0)), samples(gpus=(95.0, 80.0))),
        ("LowGPUUtilization", samples(gpus=(60.0,)), samples(gpus=(95.0, 0.0), own=0.0)),
        ("LowGPUUtilization", samples(36) + samples(4, 36, gpus=(0.0,)), samples(39) + samples(1, 39, gpus=(0.0,))),
    ],
)  # fmt: skip
def test_a_rule_on_the_system_fires_on_its_fault_once_its_patience_is_over(rule, faulty, near_miss):
    verdict, reports = judged(rule, faulty, patience=30)
    assert verdict.status == "IssuesFound"
    assert reports[rule]["RuleTriggered"] == 1 and reports[rule]["Datapoints"] == 40
    assert judged(rule, near_miss, patience=30)[0] == ("NoIssuesFound", "", None)
    for verdict in (judged(rule, faulty)[0], judged(rule, samples(gpus=()), patience=30)[0]):
        assert verdict.status == "NoIssuesFound" and verdict.details.startswith("There was nothing to judge: it needs")


def test_a_verdict_is_given_once_in_each_scan_interval():
    rows, live = samples(**STARVED), {"ends": False}
    assert judged("CPUBottleneck", rows, live, patience=1)[0] is None
    report = judged("CPUBottleneck", rows, live, patience=1, scan_interval_us=5_000_000)[1]["CPUBottleneck"]
    assert (report["RuleTriggered"], report["Violations"]) == (3, 40)
    assert report["Details"]["bottlenecks"]["1000.000"] == {"GPUs": 1, "CPUs": 1}
    assert report["RuleParameters"] == "threshold:50\ngpu_threshold:10\npatience:1\ncpu_threshold:90"


def test_outliers_are_many_long_steps_that_no_profiler_slowed():
    def status(count, ms=2000.0, **columns):
        slow = [step(200 + number, duration_ms=ms, **columns) for number in range(count)]
        return judged("StepOutlier", [*map(step, range(200)), *slow], mode="None")[0].status

    assert status(11) == "IssuesFound"
    assert status(10) == status(11, profiled=True) == status(11, ms=60.0) == "NoIssuesFound"


def test_the_first_step_must_come_in_time():
    assert judged("MaxInitializationTime", [], {"now": 1201.0, "ends": False})[0].status == "IssuesFound"
    assert judged("MaxInitializationTime", [step(0, time=1190.0)], {"now": 5000.0})[0].status == "NoIssuesFound"
    assert judged("MaxInitializationTime", [step(0, time=61.0)], threshold=1)[0].status == "IssuesFound"


def test_too_few_loader_workers_count_only_where_the_training_waits_for_them():
    def triggered(workers, wait, profiled=True):
        loader = event("loader", num_workers=workers, cores=8, pin_memory=False)
        rows = [loader, step(1, data_ms=wait), *[span("fetch", "Images")] * profiled]
        return judged("ProfilerReport", rows)[1]["Dataloader"]["RuleTriggered"]

    assert [triggered(0, 5.0), triggered(17, 0.0)] == [1, 1]
    assert [triggered(6, 5.0), triggered(0, 0.1), triggered(0, 5.0, profiled=False)] == [0, 0, 0]


def test_the_report_runs_all_eleven_with_their_overrides():
    rows = [*samples(**STARVED), step(0), step(1), span("operator", "aten::mm", self_ms=3.0)]
    assert judged("ProfilerReport", rows)[0].status == "NoIssuesFound"
    verdict, reports = judged("ProfilerReport", rows, {"now": 0.04}, cpubottleneck_PATIENCE=10)
    assert verdict.status == "IssuesFound" and len(reports) == 11
    assert [name for name, report in reports.items() if report["RuleTriggered"]] == ["CPUBottleneck"]
    assert reports["LoadBalancing"]["RuleParameters"] == "threshold:0.2\npatience:1000"
    assert len(reports["LoadBalancing"]["Details"]["algo-1"]["workloads"]["gpu0"]) == 49
    usage, framework = reports["OverallSystemUsage"]["Details"], reports["OverallFrameworkMetrics"]["Details"]
    assert list(usage) == ["CPU", "GPU", "CPU memory", "GPU memory", "I/O", "Network"]
    assert usage["CPU memory"] == {"algo-1": dict.fromkeys(("max", "p99", "p95", "p50", "min"), 25.0)}
    assert framework["phase"] == {"Step:ModeKeys.TRAIN": 50.0, "others": 50.0}
    assert framework["CPU_total"] == reports["CPUBottleneck"]["Details"]["CPU_total"] == {"aten::mm": 3000.0}


@pytest.mark.parametrize(
    ("rule", "severity", "status"),
    [
        ("dataloader", "warning", "IssuesFound"),
        ("dataloader", "info", "NoIssuesFound"),
        ("overfit", "error", "NoIssuesFound"),
    ],
)
def test_the_report_counts_stepscopes_own_warnings_on_performance(rule, severity, status):
    finding = {"rule": rule, "severity": severity, "step": 3, "message": "", "symptoms": []}
    assert judged("ProfilerReport", [step(0)], {"findings": [finding]})[0].status == status


def test_percentiles_of_a_long_series_are_close_and_its_extremes_exact():
    distribution = Distribution()
    for start in range(0, 100_000, 1250):
        distribution.extend(list(range(start, start + 1250)))
    assert distribution.summary() == pytest.approx(
        {"max": 99_999, "p99": 99e3, "p95": 95e3, "p50": 5e4, "min": 0}, 1e-3
    )
