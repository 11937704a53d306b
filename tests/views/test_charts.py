import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import planted, profiles
from support.planted.machine import START
from support.rows import add_worker, stack, steps, stored_run

import stepscope
from stepscope.rules.finding import Finding
from stepscope.store.reader import Store
from stepscope.store.schemas import conform
from stepscope.views.charts import evidence, flame, machine, style, training
from stepscope.views.curves import Curves


def traces(chart):
    return {trace["name"]: trace for trace in chart["data"]}


def evidence_for(rows):
    folder = stored_run("run", rows)
    return evidence.chart_for(stepscope.open(folder.path).findings[0], Curves(Store(folder.path)))


def test_one_spike_and_one_nan_in_a_million_steps_survive_thinning():
    number = np.arange(1_000_000)
    losses = planted.learning(len(number))
    losses[123_457], losses[765_431] = 9.0, math.nan
    columns = {"attempt": 0 * number, "train_step": number, "loss": losses, "non_finite": np.isnan(losses)}
    folder = stored_run("run")
    (folder.tables / "steps").mkdir(parents=True)
    table = conform("steps", pa.table({**columns, "mode": pa.repeat("train", len(number))}))
    pq.write_table(table, folder.tables / "steps/main.0.000001.parquet")

    drawn = traces(training.loss(Curves(Store(folder.path))))
    assert len(drawn["each step"]["x"]) <= style.POINTS
    assert (123_457, 9.0) in zip(drawn["each step"]["x"], drawn["each step"]["y"], strict=True)
    assert drawn["NaN or inf"]["x"] == [765_431]


def test_a_restarted_worker_continues_the_axis():
    folder = stored_run("run", steps([3, 2]))
    add_worker(folder, "main", steps([1.5, 1]), attempt=1)
    chart = training.loss(Curves(Store(folder.path)))
    assert traces(chart)["training"]["x"] == [0, 1, 2, 3]
    assert [(note["x"], note["text"]) for note in chart["layout"]["annotations"]] == [(2, "resumed")]


def test_a_second_softmax_is_shown_against_the_floor_of_its_loss():
    chart = evidence_for([*planted.wrong_loss_input(), *steps([2.3, 1.8, 1.6])])
    assert traces(chart)["lowest possible"]["y"] == pytest.approx([1.461, 1.461], abs=1e-3)


def test_overfit_is_drawn_on_a_linear_axis_however_low_the_training_loss_gets():
    chart = evidence_for(planted.overfit(training=np.geomspace(2, 1e-6, 350)))
    assert chart["layout"]["yaxis"]["type"] == "linear"


def test_plots_are_plotly_figures_and_a_missing_one_is_explained():
    plot = stepscope.open(stored_run("run", steps([3, 2, 1]), planted.vanishing_gradient()).path).plot
    assert plot.loss().data[0].y == (3, 2, 1)
    assert plot.layers().layout.yaxis.ticktext == tuple(f"fc{n}.weight" for n in range(5))
    assert [bar.name for bar in plot.phases().data] == ["data", "forward", "backward", "optimizer", "other"]
    with pytest.raises(stepscope.StepscopeError, match="no activation statistics to plot"):
        plot.layers("activation")
    with pytest.raises(stepscope.StepscopeError, match="Did you mean 'gradient'"):
        plot.layers("gradients")


def test_the_timeline_puts_findings_windows_phases_and_the_machine_on_one_axis():
    job = planted.simulated_job(seconds=10, pause=("eval", 60, 4.0))
    rows = [*job, *planted.gradients_not_cleared(), profiles.window("python", 0, START + 7)]
    figure = stepscope.open(profiles.launched("run", START, 24, rows).path).plot.timeline()
    drawn = {trace.name: trace for trace in figure.data}

    def at(name, second):
        return drawn[name].y[np.abs(np.array(drawn[name].x) - second).argmin()]

    assert {trace.xaxis for trace in figure.data} == {None} and figure.layout.xaxis.range == (0, 24)
    assert drawn["gradients_not_cleared"].x == pytest.approx([5.2]) and drawn["python window"].x[:2] == (7, 7.2)
    assert [at("backward", second) for second in (2, 8, 13)] == [0, 57, 0]
    assert [at("evaluation", second) for second in (2, 8, 13)] == [0, 0, 100]
    assert [at("samples/s", second) for second in (2, 8, 13)] == [None, 320, 0]
    assert [at("GPU use, GPU 0", second) > 80 for second in (2, 8, 13)] == [False, True, False]


def test_a_long_run_keeps_its_peak_of_memory_and_leaves_out_what_is_unknown():
    x, held = np.arange(100_000.0), np.ones(100_000)
    held[77_777] = 9.0
    (trace,) = machine.traces(x, {"job": held, "machine": np.full(len(x), np.nan)}, "GB")
    assert len(trace["x"]) <= 400 and max(trace["y"]) == 9.0


def test_the_flame_graph_nests_callees_and_folds_a_library_between_your_frames():
    calls = ["<module> (train.py:30)", *(f"call{n} (torch/module.py:{n})" for n in range(5)), "forward (model.py:7)"]
    rows = [
        stack("forward", "model.py:7", 300.0, frames=calls),
        stack("<module>", "train.py:30", 100.0, frames=calls[:1]),
    ]
    plot = stepscope.open(stored_run("run", rows).path).plot
    (graph,) = plot.flame().data
    assert graph.labels == ("all", "&lt;module&gt; (train.py:30)", "call0", "forward (model.py:7)")
    assert (graph.parents, graph.values) == (("", "0", "1", "2"), (0, 25_000, 0, 75_000))
    with pytest.raises(stepscope.StepscopeError, match="no stack samples of 'loader'"):
        plot.flame("loader")


def test_the_flame_graph_of_deep_and_many_stacks_stays_small():
    rows = [stack("f", "a.py:1", 1.0, frames=[f"f{n} (a.py:{depth})" for depth in range(300)]) for n in range(60)]
    figure = stepscope.open(stored_run("run", rows).path).plot.flame()
    assert len(figure.data[0].ids) == flame.MOST_BOXES and figure.layout.height < 1000


def test_spans_and_stacks_are_tables_and_a_wrong_kind_is_explained():
    run = stepscope.open(profiles.profiled_run().path)
    assert run.spans("aten::add*", kind="operator")["self_ms"].sum() == 4 * 19.0
    assert set(run.stacks()["where"]) == {"model.py:7", "train.py:12", "data.py:31"}
    with pytest.raises(stepscope.StepscopeError, match="Did you mean 'operator'"):
        run.spans(kind="operators")


@pytest.fixture(scope="module")
def busy_curves(tmp_path_factory):
    rows = planted.simulated_job(seconds=5, memory_limit_bytes=16e9)
    rows = [row._replace(memory_bytes=1e9) if hasattr(row, "loss") else row for row in rows]
    return Curves(Store(profiles.launched(tmp_path_factory.mktemp("busy") / "run", START, 12, rows, rows).path))


@pytest.mark.parametrize(
    ("rule", "facts", "shown"),
    [
        ("dataloader", {}, "data"),
        ("debug_mode_on", {}, "backward"),
        ("cpu_bottleneck", {}, "busiest core"),
        ("io_bottleneck", {}, "disk busy"),
        ("low_gpu_utilization", {}, "GPU 0"),
        ("batch_size", {}, "in use"),
        ("load_balancing", {}, "optimizer"),
        ("step_outlier", {}, "median"),
        ("recompilation", {}, "median"),
        ("thread_oversubscription", {}, "threads that want a core"),
        ("memory_leak", {}, "limit"),
        ("out_of_memory", {}, "limit"),
        ("out_of_memory", {"memory": "device"}, "capacity"),
        ("out_of_memory", {"memory": "shared"}, "/dev/shm"),
        ("gpu_memory_increase", {}, "memory"),
        ("stalled_training", {}, "rank1"),
        ("max_initialization_time", {}, "rank0"),
    ],
)
def test_each_performance_finding_has_a_chart_of_its_own(busy_curves, rule, facts, shown):
    assert shown in traces(evidence.chart_for(Finding(rule, "warning", 3, "", "", "", evidence=facts), busy_curves))
