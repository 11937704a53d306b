import math

import numpy as np
import pytest
from support.planted import dead_relu, learning, non_finite, relu, vanishing_gradient
from support.rows import evaluation, fired, judge, step, steps, tables


def test_a_nan_is_named_with_its_step_phase_and_layer():
    (finding,) = judge(non_finite(type="LayerNorm")).findings
    assert (finding.rule, finding.severity, finding.step, finding.subject) == ("non_finite", "error", 30, "block.2")
    assert finding.message == (
        "The forward pass made NaN or inf, first in block.2 (LayerNorm), from finite inputs and weights. "
        "5 steps were hit."
    )


def test_a_layer_that_has_only_a_number_is_called_a_layer():
    (finding,) = judge(non_finite(layer="1")).findings
    assert (finding.subject, "first in layer 1," in finding.message) == ("1", True)


def test_the_operator_is_named_with_its_operands_and_its_own_fix():
    (finding,) = judge(non_finite(operator="log", operands=[[0.0, 1.0]])).findings
    assert finding.message.startswith("log() in block.2 made NaN or inf of finite values (0 to 1).")
    assert "log_softmax" in finding.fix


@pytest.mark.parametrize(
    ("rows", "phase"),
    [
        ([step(3, math.inf)], "forward or loss"),
        ([step(3, 0.5, non_finite=True)], "backward"),
        (evaluation(3, [math.nan]), "evaluation"),
    ],
)
def test_with_no_origin_the_steps_tell_the_phase(rows, phase):
    (finding,) = judge([*steps([3, 2, 1]), *rows]).findings
    assert (finding.step, finding.evidence["phase"]) == (3, phase)


def test_a_nan_that_the_scaler_skipped_is_a_warning_until_one_is_applied():
    skipped = [step(0), step(1, math.nan, skipped=True)]
    assert fired(skipped) == [("non_finite", "warning")]
    assert fired([*skipped, step(2, math.nan)]) == [("non_finite", "error")]


def test_the_rank_where_a_nan_was_born_is_the_one_reported():
    infected, origin = tables(non_finite(phase="backward"), "rank0"), tables(non_finite(phase="input"), "rank1")
    (finding,) = judge(infected, origin).findings
    assert (finding.evidence["worker"], finding.evidence["phase"]) == ("rank1", "input")


@pytest.mark.parametrize(
    "rows",
    [steps([1, 1e300, 1]), [step(0, grad_norm=math.inf, loss_scale=65536.0, skipped=True)]],
    ids=["a huge loss", "a scaler's overflow"],
)
def test_near_misses_of_non_finite_are_clear(rows):
    assert judge(rows).rules["non_finite"] == "clear"


def test_a_dead_relu_is_reported_from_the_step_where_it_died():
    (finding,) = judge(dead_relu()).findings
    assert (finding.rule, finding.severity, finding.step, finding.subject) == ("dead_relu", "warning", 10, "act")
    assert finding.message.startswith("95% of this ReLU's 100 units")


def test_of_several_dead_layers_the_first_is_named():
    (finding,) = judge(dead_relu(name="a", position=5), dead_relu(name="z", position=1)).findings
    assert (finding.subject, finding.evidence["layers"]) == ("z", ["z", "a"])


@pytest.mark.parametrize(
    "rows",
    [
        dead_relu(dead=90),
        [relu(n, np.arange(100) // 5 != n) for n in range(10)],
        dead_relu(inputs=1),
        [*dead_relu(), relu(200, 0)],
    ],
    ids=["at the threshold", "sparse, with other units each time", "too few inputs", "recovered"],
)
def test_near_misses_of_dead_relu_are_clear(rows):
    assert judge(rows).rules["dead_relu"] == "clear"


def test_a_vanishing_gradient_names_the_first_layer_and_the_fall():
    (finding,) = judge(vanishing_gradient()).findings
    assert (finding.rule, finding.step, finding.subject) == ("vanishing_gradient", 0, "fc0.weight")
    assert "8 orders of magnitude over 5 layers, from 1.0e-01 in fc4.weight to 1.0e-09 here" in finding.message


@pytest.mark.parametrize(
    "rows",
    [
        vanishing_gradient([1e-9, 2e-9, 3e-9, 4e-9]),
        vanishing_gradient([1e-5, 1e-3, 1e-1, 10]),
        vanishing_gradient([1e-9, 1e-2, 2e-2, 1e-1]),
        vanishing_gradient([0, 0, 1e-2, 2e-2, 1e-1]),
        vanishing_gradient(update=1e-3),
        vanishing_gradient(at=[20, 25, 30]),
        vanishing_gradient() + vanishing_gradient([0.1] * 5, at=[60]),
    ],
    ids=["small everywhere", "large enough", "one layer", "exactly zero", "Adam moves it", "brief", "recovered"],
)
def test_near_misses_of_vanishing_gradient_are_clear(rows):
    assert judge(rows).rules["vanishing_gradient"] == "clear"


@pytest.mark.parametrize(
    ("rule", "rows"),
    [
        ("non_finite", [step(0, None)]),
        ("dead_relu", steps(learning())),
        ("dead_relu", dead_relu(samples=6)),
        ("vanishing_gradient", vanishing_gradient(at=[0, 5, 10])),
        ("vanishing_gradient", vanishing_gradient([1e-9, 1e-1])),
        ("vanishing_gradient", vanishing_gradient(shape=[100])),
    ],
)
def test_too_little_is_no_data(rule, rows):
    assert judge(rows).rules[rule] == "no_data"
