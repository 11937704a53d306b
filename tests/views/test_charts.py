import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import planted
from support.rows import add_worker, steps, stored_run

import stepscope
from stepscope.store.reader import Store
from stepscope.store.schemas import conform
from stepscope.views.charts import evidence, style, training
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
