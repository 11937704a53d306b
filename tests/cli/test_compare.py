import json
import math

import pytest
from rich.cells import cell_len
from support import planted, rows

LAYERS = ["first", "last"]
KINDS = ["weight", "update", "gradient", "activation", "input"]


def training(*changed, parts=math.inf, sampled=(0, 4, 8), loss_parts=math.inf):
    """Ten steps. From step `parts` on, the tensors of the `changed` kinds have another norm."""
    made = [rows.step(n, 1.0 + 1e-6 * (n >= loss_parts)) for n in range(10)]
    return made + [
        rows.stat(n, kind=kind, name=name, position=place, norm=2.0 if n >= parts and kind in changed else 1.0)
        for n in sampled
        for kind in KINDS
        for place, name in enumerate(LAYERS)
    ]


@pytest.fixture
def compared(command):
    def compared(a, b, *options, **about_b):
        rows.stored_run("a", a)
        rows.stored_run("b", b, **about_b)
        shown = command("compare", "a", "b", *options)
        assert shown.returncode == 0 and max(map(cell_len, shown.stdout.splitlines())) <= 80
        return json.loads(command("compare", "a", "b", "--json", *options).stdout), " ".join(shown.stdout.split())

    return compared


def test_twins_agree_even_in_their_nans(compared):
    facts, text = compared(*[[*training(), rows.step(10, math.nan)]] * 2)
    assert facts["parting"]["first"] is None and not any(facts["differences"].values())
    assert text.count("loss 1 → NaN in training") == 2
    assert "agree in the 11 steps" in text and "3 steps sampled in both" in text


@pytest.mark.parametrize(
    ("changed", "first"),
    [
        (KINDS, ["input", "first"]),
        (KINDS[:4], ["activation", "first"]),
        (KINDS[:3], ["gradient", "last"]),
        (KINDS[:2], ["update", "first"]),
        (KINDS[:1], ["weight", "first"]),
    ],
)
def test_the_first_tensor_is_the_first_to_be_computed(compared, changed, first):
    facts, text = compared(training(), training(*changed, parts=4))
    assert [facts["parting"]["first"][key] for key in ("step", "kind", "name")] == [4, *first]
    assert "not compared in steps 1 to 3" in text


def test_a_loss_places_the_parting_between_the_steps_sampled_in_both(compared):
    facts, text = compared(training(), training("activation", parts=6, sampled=(0, 4, 6, 8), loss_parts=5))
    parting = facts["parting"]
    assert (parting["first"]["kind"], parting["first"]["step"], parting["tensor"]["step"]) == ("loss", 5, 8)
    assert "1 in A and 1.000001 in B" in text and "the step is exact" in text


def test_a_tolerance_forgives_rounding(compared):
    assert compared(training(), training(loss_parts=0), "--tolerance", 1e-4)[0]["parting"]["first"] is None


def test_one_process_is_compared_with_the_first_rank(compared):
    assert compared(training(), training(loss_parts=2), worker="rank0")[0]["parting"]["first"]["step"] == 2


def test_a_run_without_training_agrees_with_nothing(compared):
    assert "no training step in common" in compared(training(), [])[1]


def test_it_tells_what_differs_and_only_that(compared):
    def run(lr, ms):
        optimizer = rows.event("optimizer", subject="SGD", serial=0, elements=9, groups=[{"lr": lr, "momentum": 0.9}])
        return [optimizer, *rows.steps([1.0] * 5, duration_ms=ms, memory_bytes=ms * 1e6)]

    command = ["python", "train.py", "--note", "模型\x1b[2J" * 60]
    facts, text = compared(run(0.1, 10.0), run(0.2, 15.0) + planted.dead_relu(), command=command)
    assert facts["differences"]["optimizer"] == {"lr": {"a": 0.1, "b": 0.2}}
    assert facts["differences"]["findings"] == {"dead_relu": {"a": None, "b": "warning at step 10"}}
    assert list(facts["differences"]["launch"]) == ["command"] and "\x1b" not in text
    assert "median step 10 ms 15 ms (+50%)" in text and "10 MB 15 MB (+50%)" in text


def test_a_missing_run_is_refused(command):
    rows.stored_run("a")
    done = command("compare", "a", "b")
    assert done.returncode == 2 and "b does not exist" in done.stderr
