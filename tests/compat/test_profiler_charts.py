"""The five charts, as figures. `tests/jobs/test_analysis.py` shows them in a browser."""

import webbrowser

import pytest
from smdebug.profiler import LocalAlgorithmMetricsReader, LocalSystemMetricsReader
from smdebug.profiler.analysis.notebook_utils import MetricsHistogram, StepHistogram
from smdebug.profiler.analysis.notebook_utils.heatmap import Heatmap
from smdebug.profiler.analysis.notebook_utils.step_timeline_chart import StepTimelineChart
from smdebug.profiler.analysis.notebook_utils.timeline_charts import TimelineCharts
from support import analysed, profiles
from support.analysed import START, us

TOTALS = {"select_dimensions": ["CPU", "GPU", "I/O"], "select_events": ["total"]}


@pytest.fixture(autouse=True)
def _no_browser(monkeypatch):
    monkeypatch.setattr(webbrowser, "get", pytest.fail)
    monkeypatch.setattr(webbrowser, "open", pytest.fail)


def readers_of(path):
    return LocalSystemMetricsReader(path), LocalAlgorithmMetricsReader(path)


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    return readers_of(analysed.record(tmp_path_factory.mktemp("analysed") / "run").path)


def all_five(system, framework):
    metrics, steps = MetricsHistogram(system), StepHistogram(framework)
    metrics.plot(**TOTALS)
    steps.plot()
    lines = TimelineCharts(system, framework_metrics_reader=None, **TOTALS)
    return metrics, steps, lines, Heatmap(system, framework, plot_height=200, **TOTALS), StepTimelineChart(framework)


def test_a_total_is_the_mean_of_its_dimension(readers):
    lines = TimelineCharts(*readers, x=4, **TOTALS)
    assert {dimension: set(events["total"][:, 1]) for dimension, events in lines.system_metrics.items()} == {
        "CPUUtilization-nodeid:algo-1": {50},
        "I/OWaitPercentage-nodeid:algo-1": {1},
        "GPUUtilization-nodeid:algo-1": {40},
        "GPUMemoryUtilization-nodeid:algo-1": {25},
    }
    assert [trace.y for trace in lines.figure.data] == [(value,) * 12 for value in (50, 1, 40, 25)]
    assert lines.figure.layout.xaxis.range == (4.25, 5.75)


def test_the_heat_map_has_a_row_for_each_core_and_gpu_by_default(readers):
    (cells,) = Heatmap(readers[0], show_workers=False).figure.data
    rows = dict(zip(cells.y, cells.z, strict=True))
    assert (
        len(rows) == 9
        and list(rows["CPUUtilization_cpu0"]) == [90] * 12
        and list(rows["GPUUtilization_gpu1"]) == [0] * 12
    )


def test_histograms_of_rates_have_their_own_range(readers):
    histogram = MetricsHistogram(readers[0])
    histogram.plot(us(START + 1), us(START + 2), select_events="Write")
    (bars,) = histogram.figure.data
    assert (bars.y[-1], sum(bars.y), bars.x[-1]) == (2, 2, 1.98)


def test_step_charts_show_each_mode(readers):
    histogram = StepHistogram(readers[1])
    histogram.plot(starttime=histogram.last_timestamp - 950_000, endtime=histogram.last_timestamp)
    assert {key: (len(own), own[0]) for key, own in histogram.step_metrics.items()} == {
        "Step:ModeKeys.TRAIN-nodeid:algo-1": (10, 0.1),
        "Forward-nodeid:algo-1": (10, 0.02),
        "Backward(post-forward)-nodeid:algo-1": (10, 0.03),
    }
    assert [sum(trace.y) for trace in histogram.figure.data] == [10] * 3
    lines = {trace.name: trace for trace in StepTimelineChart(readers[1]).figure.data}
    assert lines["Step:ModeKeys.TRAIN"].customdata == tuple(range(1, 40))
    assert lines["Step:ModeKeys.EVAL"].y == (250, 250)


def test_ranks_on_one_node_are_apart_if_workers_are_shown():
    folder = profiles.profiled_run()
    analysed.set_pids(folder, rank0=70, rank1=71)
    histogram = StepHistogram(LocalAlgorithmMetricsReader(folder.path))
    histogram.plot(select_metrics=["Forward-node"])
    assert list(histogram.step_metrics) == ["Forward-nodeid:70-algo-1", "Forward-nodeid:71-algo-1"]
    histogram.plot(select_metrics=["Forward-node"], show_workers=False)
    assert {key: len(own) for key, own in histogram.step_metrics.items()} == {"Forward": 80}


def test_indexes_of_the_timeline_lead_to_the_events_between_them(readers, capsys):
    lines = TimelineCharts(readers[0], None, **TOTALS)
    lines.find_time_annotations([3, 4])
    said = capsys.readouterr().out
    assert "500 ms in Step:ModeKeys.TRAIN (6 events)" in said and "28 ms in cpu_functions: aten::addmm" in said
    lines.plot_detailed_profiler_data([1, 4])
    assert {"DataLoaderWorker 1", "cpu_functions", "Forward"} <= {trace.name for trace in lines.detail_figure.data}
    with pytest.raises(ValueError, match="has 12 samples"):
        lines.find_time_annotations([700, 710])


def test_charts_begin_empty_and_grow_with_a_job_that_has_no_gpu():
    growing = analysed.Growing("run")
    charts = all_five(*readers_of("run"))
    assert all(not chart.figure.data and "There " in chart.figure.layout.annotations[0].text for chart in charts)
    for count, numbers in ((1, range(2)), (3, range(2, 6))):
        growing.add([*analysed.cpu_only([number + 1 for number in numbers], 100.0), *analysed.steps(numbers)])
        for chart in charts:
            chart.update_data(us(START + 2 * count))
        metrics, steps, lines, heat, pace = (chart.figure.data for chart in charts)
        assert [bars.y[-1] for bars in metrics] == [len(line.y) for line in lines] == [len(heat[0].x)] == [2 * count]
        assert sum(steps[0].y) == len(pace[0].y) + 1 == 2 * count


def test_a_long_run_is_thinned_and_keeps_its_peak():
    rows = [*analysed.cpu_only(range(100), 10.0), *analysed.cpu_only([100], 99.0), *analysed.cpu_only(range(101, 5000))]
    system = LocalSystemMetricsReader(profiles.launched("run", START, 5000, rows).path)
    (line,) = TimelineCharts(system, None, x=100, **TOTALS).figure.data
    assert len(line.y) <= 1100 and line.customdata[line.y.index(99)] == 100
    assert line.customdata[-100:] == tuple(range(4900, 5000))
    assert len(Heatmap(system).figure.data[0].x) <= 600


def test_a_wrong_reader_or_selection_is_explained(readers):
    with pytest.raises(TypeError, match="wait_for_framework_profiling_data_to_be_available"):
        StepTimelineChart(None)
    with pytest.raises(ValueError, match="list of regexes"):
        Heatmap(readers[0], select_events=["("])
    assert "CPUUtilization" in Heatmap(readers[0], select_dimensions=["TPU"]).figure.layout.annotations[0].text
