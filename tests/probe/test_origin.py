"""The first NaN is traced to its phase, layer, operator and line, and its scene reproduces it."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from support import commands
from support.recording import record
from support.training import batches, fingerprint, mlp, seed
from torch import nn

import stepscope
from stepscope.probe.budget import Budget

AT = 21


class Block(nn.Module):
    def __init__(self, spoil):
        super().__init__()
        self.inner, self.spoil = nn.Linear(64, 64), spoil
        self.register_buffer("armed", torch.tensor(False))

    def forward(self, hidden):
        hidden = self.inner(hidden)
        # An innocent mask comes first.
        hidden = hidden * hidden.masked_fill(torch.arange(64) > 50, -torch.inf).softmax(1)
        return self.spoil(hidden, float(self.armed))


def unspoiled(hidden, armed):
    return hidden


def root_in_model(hidden, armed):
    return hidden + (hidden.abs() + 1 - 2 * armed).sqrt()  # here


def root_at_zero_in_model(hidden, armed):
    return hidden + (hidden.abs() * (1 - armed) + 1 - armed).sqrt()  # here


def fully_masked(hidden, armed):
    scores = hidden.masked_fill(torch.full(hidden.shape, bool(armed)), -torch.inf)
    return scores.softmax(1)  # here


def dropped_then_divided(hidden, armed):
    return hidden / (F.dropout(torch.ones(64), 0.02) + 1 - armed)  # here


def overflow(hidden, armed):
    return F.linear(hidden + 1 + 300 * armed, torch.full((64, 64), 1 + 300 * armed) / 64 ** (1 - armed))  # here


def ordinary(scores, labels, armed):
    return F.cross_entropy(scores, labels)


def log_of_softmax(scores, labels, armed):
    chances = (scores * (1 + 1e6 * armed)).softmax(1)
    logs = chances.log()  # here
    return -(logs * F.one_hot(labels, 10)).sum(1).mean()


def distance(scores, labels, armed):
    gap = (scores - F.one_hot(labels, 10)) * (1 - armed)
    return gap.square().sum(1).sqrt().mean()  # here


def all_ignored(scores, labels, armed):
    return F.cross_entropy(scores, labels - 100 - labels if armed else labels)  # here


def build(spoil):
    return mlp(nn.Dropout(0.1), Block(spoil))


def train(spoil, loss_of, half=False, compiled=False, steps=AT + 2):
    seed()
    model = build(spoil)
    call = torch.compile(model, backend="aot_eager") if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number, (inputs, labels) in enumerate(batches(steps)):
        model[2].armed.fill_(number == AT)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = loss_of(call(inputs), labels, float(number == AT))
        loss.backward()
        optimizer.step()
    return fingerprint(model)


def marked_line(*functions):
    sources = map(inspect.getsourcelines, functions)
    return next(first + n for lines, first in sources for n, line in enumerate(lines) if line.endswith("# here\n"))


CASES = [
    (root_in_model, ordinary, {}, "forward", "2", "sqrt"),
    (root_in_model, ordinary, {"compiled": True}, "forward", "2", "sqrt"),
    (fully_masked, ordinary, {}, "forward", "2", "softmax"),
    (dropped_then_divided, ordinary, {}, "forward", "2", "div"),
    (overflow, ordinary, {"half": True}, "forward", "2", "mm"),
    (root_at_zero_in_model, ordinary, {}, "backward", "2", "sqrt"),
    (unspoiled, log_of_softmax, {}, "loss", None, "log"),
    (unspoiled, distance, {}, "backward", None, "sqrt"),
    (unspoiled, distance, {"half": True}, "backward", None, "sqrt"),
    (unspoiled, all_ignored, {}, "loss", None, "cross_entropy"),
]


@pytest.fixture(autouse=True)
def _the_opening_lasts(monkeypatch):
    """On a busy machine, or after a compilation, its second would be spent."""
    monkeypatch.setattr(Budget, "spares", lambda self, seconds: True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("every", [10, 7], ids=["between samples", "in a sampled step"])
@pytest.mark.parametrize(("spoil", "loss_of", "options", "phase", "layer", "operator"), CASES)
def test_the_origin_is_named_and_the_scene_reproduces_it(spoil, loss_of, options, phase, layer, operator, every):
    watched = record(lambda: train(spoil, loss_of, **options), stats_every=every)
    (finding,) = watched.run.findings
    assert (finding.rule, finding.step) == ("non_finite", AT)
    assert [finding.evidence[name] for name in ("phase", "layer", "operator")] == [phase, layer, operator]
    assert finding.where.endswith(f"test_origin.py:{marked_line(spoil, loss_of)}")
    assert watched.result == train(spoil, loss_of, **options)

    model, scene = build(spoil).eval(), watched.run.scene()
    batch = scene.restore(model)
    with torch.autocast("cpu", torch.float16, enabled=bool(scene.autocast)):
        loss = loss_of(model(*batch.args), batch.targets[0], 1.0)
    loss.backward()
    assert scene.step == AT and bool(scene.autocast) == ("half" in options)
    assert loss.isfinite() == (phase == "backward")
    assert phase != "backward" or not model[0].weight.grad.isfinite().all()


def test_the_scene_has_the_weights_from_before_the_update_and_the_random_state():
    seen = {}

    def watching(scores, labels, armed):
        seen["scores"] = scores.detach().clone() if armed else seen.get("scores")
        return distance(scores, labels, armed)

    scene = record(lambda: train(unspoiled, watching), stats_every=10).run.scene()
    model = build(unspoiled)
    assert torch.equal(model(*scene.restore(model).args), seen["scores"])
    with pytest.raises(stepscope.StepscopeError, match="Pass an unwrapped Sequential"):
        scene.restore(mlp())


def test_the_replay_fires_no_gradient_hook_of_the_scripts():
    def training():
        calls, model = [], build(unspoiled)
        model[0].weight.register_hook(calls.append)
        model[2].register_full_backward_hook(lambda *_: calls.append(1))
        inputs, labels = next(batches(1))
        distance(model(inputs), labels, 1.0).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return len(calls)

    watched = record(training)
    assert watched.result == 2 and watched.run.findings[0].evidence["operator"] == "sqrt"


def test_past_the_budget_the_phase_is_still_named(monkeypatch):
    monkeypatch.setattr(Budget, "spares", lambda self, seconds: False)
    (finding,) = record(lambda: train(unspoiled, log_of_softmax), stats_every=10).run.findings
    assert (finding.step, finding.evidence["phase"], finding.evidence["operator"]) == (AT, "loss", None)


def test_a_setting_keeps_the_batch_out_of_the_run():
    run = record(lambda: train(root_in_model, ordinary), nan_scene=False).run
    assert not (run.path / "tensors").exists()
    with pytest.raises(stepscope.StepscopeError, match="settings"):
        run.scene()


@pytest.mark.parametrize("saves", [False, True], ids=["ends at once", "finishes its step and saves"])
def test_stop_on_non_finite_stops_before_the_weights_are_spoiled(saves):
    script = f"""
        import signal, sys, torch

        told = []
        if {saves}:
            signal.signal(signal.SIGTERM, lambda *_: told.append(1))
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(1000):
            before = model.weight.clone()
            optimizer.zero_grad()
            (model(torch.randn(8, 4)).square().sum() * (step < 30)).sqrt().backward()
            optimizer.step()
            print(step, torch.equal(before, model.weight), flush=True)
            if told:
                sys.exit()
    """
    done = commands.stepscope("run", "--out", "run", "--stop-on", "non_finite", commands.write("train.py", script))
    assert done.returncode == 80 and "stopped by non_finite" in done.stderr
    assert done.stdout.splitlines()[-1] == ("30 True" if saves else "29 False")
    assert stepscope.open("run").scene().step == 30
