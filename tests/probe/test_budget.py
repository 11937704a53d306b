"""The budget, on made-up costs."""

import pytest

from stepscope.format.settings import Settings
from stepscope.probe.budget import Budget


def simulate(steps, step_ms, plain_ms, sample_ms, alarms=(), **settings):
    """The sampled steps."""
    budget, sampled = Budget(Settings(**settings)), []
    for step in range(steps):
        is_sampled = budget.takes_sample(step)
        sampled += [step] * is_sampled
        cost = (sample_ms if is_sampled else plain_ms) / 1e3
        budget.pay(step, step_ms / 1e3 + cost, cost, is_sampled)
        if step in alarms:
            budget.alarm(step)
    return sampled


@pytest.mark.parametrize(("step_ms", "plain_ms", "sample_ms"), [(2, 0.07, 3), (50, 0.2, 20), (500, 0.4, 900)])
def test_the_steady_state_keeps_to_the_promise_and_still_has_samples(step_ms, plain_ms, sample_ms):
    late = [step for step in simulate(100_000, step_ms, plain_ms, sample_ms) if step >= 50_000]
    assert plain_ms + len(late) * sample_ms / 50_000 <= max(step_ms / 100, 0.15)
    assert len(late) >= 20


def test_the_opening_is_dense_and_costs_a_second():
    assert simulate(5, 10, 0.1, 5) == [0, 1, 2, 3, 4]
    assert simulate(200, 10, 0.1, 100) == [*range(10), 16, 32, 64, 128]


def test_the_dearest_samples_still_come_as_the_run_doubles():
    assert simulate(40, 10, 0.1, 5000) == [0, 1, 2, 4, 8, 16, 32]


def test_vitals_that_use_up_the_budget_do_not_starve_the_samples():
    assert len([step for step in simulate(40_000, 2, 0.5, 3) if step > 20_000]) >= 20


def test_an_alarm_samples_the_next_step_and_lasting_trouble_ever_less():
    assert 1001 in simulate(1100, 10, 0.1, 50, alarms={1000})
    assert len([step for step in simulate(3000, 10, 0.1, 50, alarms=range(1000, 3000)) if step > 1000]) < 20


def test_ranks_of_different_speed_share_the_samples_of_the_slower():
    quick, slow = ({s for s in simulate(20_000, 30, 0.1, cost) if s > 5000} for cost in (10, 35))
    assert slow and slow < quick


def test_a_larger_budget_buys_more_samples_and_a_fixed_spacing_is_kept():
    assert len(simulate(5000, 50, 0.2, 100, budget_percent=10)) > 2 * len(simulate(5000, 50, 0.2, 100))
    assert simulate(30, 10, 0.1, 5000, stats_every=7) == [0, 7, 14, 21, 28]
