"""The analysis API on one real job, while it runs and afterwards, and its charts in a notebook."""

import types

import nbclient
import nbformat
import pytest
from playwright.sync_api import sync_playwright
from sagemaker.debugger import (
    DataloaderProfilingConfig,
    DetailedProfilingConfig,
    FrameworkProfile,
    ProfilerConfig,
    PythonProfiler,
    PythonProfilingConfig,
    cProfileTimer,
)
from smdebug.profiler.analysis.notebook_utils.heatmap import Heatmap
from smdebug.profiler.analysis.notebook_utils.metrics_histogram import MetricsHistogram
from smdebug.profiler.analysis.notebook_utils.step_histogram import StepHistogram
from smdebug.profiler.analysis.notebook_utils.step_timeline_chart import StepTimelineChart
from smdebug.profiler.analysis.notebook_utils.timeline_charts import TimelineCharts
from smdebug.profiler.analysis.notebook_utils.training_job import TrainingJob
from smdebug.profiler.analysis.python_profile_analysis import cProfileAnalysis
from smdebug.profiler.analysis.utils.merge_timelines import MergedTimeline, MergeUnit
from smdebug.profiler.analysis.utils.pandas_data_analysis import PandasFrameAnalysis, Resource, StatsBy
from smdebug.profiler.analysis.utils.profiler_data_to_pandas import PandasFrame
from smdebug.profiler.analysis.utils.pytorch_dataloader_analysis import PT_dataloader_analysis
from smdebug.trials import create_trial
from support import needs
from support.commands import wait_until
from support.estimators import GATED_TRAINING, estimator
from support.trace_check import read_trace

import stepscope

TRAIN = "Step:ModeKeys.TRAIN"
TOTALS = {"select_dimensions": ["CPU", "GPU", "I/O"], "select_events": ["total"]}
QUIET = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]

FIRST_CELL = """
import stepscope
stepscope.compat.install()
from smdebug.profiler.analysis.notebook_utils import *
from smdebug.profiler.analysis.notebook_utils import heatmap, step_timeline_chart, timeline_charts
job = TrainingJob({name!r})
job.wait_for_sys_profiling_data_to_be_available()
job.wait_for_framework_profiling_data_to_be_available()
system, framework = job.get_systems_metrics_reader(), job.get_framework_metrics_reader()
MetricsHistogram(system).plot(select_events=["cpu0"])
"""
SECOND_CELL = """
MetricsHistogram(system).plot(select_events=["total"])
StepHistogram(framework).plot()
step_timeline_chart.StepTimelineChart(framework)
timeline_charts.TimelineCharts(system, framework, select_events=["total"])
growing = heatmap.Heatmap(system, endtime=1)
"""


def points(chart):
    """How many a histogram counts, or how far another chart reaches."""
    traces = chart.figure.data
    return sum(sum(bars.y) for bars in traces) if traces[0].type == "bar" else traces[0].x[-1]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A job that has ended, with what was seen of it while it ran."""
    folder = tmp_path_factory.mktemp("analysis")
    windows = FrameworkProfile(
        detailed_profiling_config=DetailedProfilingConfig(start_step=5, num_steps=2),
        dataloader_profiling_config=DataloaderProfilingConfig(start_step=12, num_steps=10),
        python_profiling_config=PythonProfilingConfig(
            start_step=9, num_steps=2, python_profiler=PythonProfiler.CPROFILE, cprofile_timer=cProfileTimer.TOTAL_TIME
        ),
    )
    config = ProfilerConfig(system_monitor_interval_millis=100, framework_profile_params=windows)
    gate = folder / "gate"
    own = estimator(
        GATED_TRAINING, name=folder / "train.py", profiler_config=config, hyperparameters={"gate": gate.as_posix()}
    )
    own.fit(wait=False)
    job = TrainingJob(own.latest_training_job.name, "us-west-2")
    seen = types.SimpleNamespace(job=job, estimator=own)
    seen.early_readers = job.get_systems_metrics_reader(), job.get_framework_metrics_reader()
    frames = PandasFrame(job.profiler_s3_output_path)
    job.wait_for_sys_profiling_data_to_be_available()
    job.wait_for_framework_profiling_data_to_be_available()
    system, framework = job.get_systems_metrics_reader(), job.get_framework_metrics_reader()
    wait_until(lambda: len(frames.get_all_framework_metrics([TRAIN])) > 25)
    system.refresh_event_file_list()
    framework.refresh_event_file_list()

    metrics, steps = MetricsHistogram(system), StepHistogram(framework)
    metrics.plot(starttime=0, endtime=system.get_timestamp_of_latest_available_file(), **TOTALS)
    steps.plot(starttime=steps.last_timestamp - 5_000_000, endtime=steps.last_timestamp, show_workers=True)
    lines = TimelineCharts(
        system, framework_metrics_reader=None, select_dimensions=["CPU", "GPU"], select_events=["total"]
    )
    heat = Heatmap(system, framework, plot_height=200, **TOTALS)
    charts = [metrics, steps, lines, TimelineCharts(system, framework, **TOTALS), heat, StepTimelineChart(framework)]
    seen.points = [list(map(points, charts))]

    trial = create_trial(job.profiler_s3_output_path, profiler=True)
    later = max(steps.last_timestamp, system.get_timestamp_of_latest_available_file()) + 300_000
    trial.wait_for_data(later, 0)
    for chart in charts:
        chart.update_data(later)
    seen.points.append(list(map(points, charts)))
    seen.status, seen.trial, seen.frames = job.describe_training_job()["TrainingJobStatus"], trial, frames
    gate.touch()
    own.latest_training_job.wait(logs=False)
    return seen


def test_a_training_job_names_its_output_and_makes_readers_when_it_has_waited(watched):
    config, path = watched.job.get_config_and_profiler_s3_output_path()
    assert path == f"{config['S3OutputPath'].rstrip('/')}/{watched.job.name}/profiler-output"
    assert path == watched.job.profiler_s3_output_path and config["ProfilingIntervalInMilliseconds"] == 100
    assert watched.early_readers == (None, None)
    assert watched.job.describe_training_job()["TrainingJobStatus"] == "Completed" and watched.trial.job_finished()


def test_the_charts_have_data_and_grow_while_the_job_runs(watched):
    assert watched.status == "InProgress"
    assert all(0 < before < after for before, after in zip(*watched.points, strict=True)), watched.points


def test_the_frames_hold_the_runs_steps_and_samples(watched):
    system = watched.frames.get_all_system_metrics()
    steps = watched.frames.get_all_framework_metrics(selected_framework_metrics=[TRAIN, "Step:ModeKeys.GLOBAL"])
    analysis = PandasFrameAnalysis(system, steps)
    recorded = stepscope.open(watched.frames.system_metrics_reader.records.location.folder.path).steps()
    assert (steps["duration_us"] / 1e3).tolist() == pytest.approx(recorded["duration_ms"].tolist(), abs=0.001)
    assert analysis.get_step_statistics(StatsBy.TRAINING_PHASE)["duration_p50_us"].item() > 10_000
    assert 0 < analysis.get_utilization_stats(Resource.CPU)["utilization_mean"].item() <= 100
    assert 0 < analysis.get_job_statistics()["initialization_%"] < 100


def test_each_window_shows_in_its_own_analysis(watched):
    path = watched.job.profiler_s3_output_path
    operators = watched.frames.get_all_framework_metrics(["aten::addmm"])
    assert operators["step"].tolist() == [5, 5, 6, 6]
    loader = PT_dataloader_analysis(watched.frames)
    assert loader.initialize_metric[["step", "num_workers", "pin_memory"]].values.tolist() == [[16, 0, "False"]]
    assert loader.dataIter_metric["step"].tolist() == sorted([*range(12, 22), 16])
    functions = cProfileAnalysis("stats", s3_path=path).fetch_profile_stats_by_step(9, 10).function_stats_list
    assert [f.total_calls for f in functions if "time.sleep" in f.function_name] == [2]
    events = read_trace(MergedTimeline(path, output_directory=".").merge_timeline(5, 6, MergeUnit.STEP))
    assert [event["name"] for event in events].count("aten::addmm") == 2


def test_a_wait_ends_when_the_job_has_ended_without_such_data():
    own = estimator("raise SystemExit(3)", disable_profiler=True)
    own.fit(wait=False)
    with pytest.raises(RuntimeError, match=r"(?s)is Failed.*no framework metrics"):
        TrainingJob(own.latest_training_job.name).wait_for_framework_profiling_data_to_be_available()


def test_a_notebooks_page_draws_the_charts_with_no_network_even_without_an_earlier_cell(watched, tmp_path):
    sources = FIRST_CELL.format(name=watched.job.name), SECOND_CELL, "growing.update_data()"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(notebook)
    assert not notebook.cells[2].outputs
    page_file = tmp_path / "notebook.html"
    page_file.write_text("<meta charset=utf-8>" + "".join(out.data["text/html"] for out in notebook.cells[1].outputs))
    chromium, trouble = needs.program("chromium", "chromium-browser", "google-chrome"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
        page.on("pageerror", trouble.append)
        page.goto(page_file.as_uri())
        drawn = page.locator(".js-plotly-plot").filter(has=page.locator(".js-line, .point, .hm image"))
        wait_until(lambda: trouble or drawn.count() == 5)
    assert not trouble
