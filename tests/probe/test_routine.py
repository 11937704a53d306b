"""The cheap way through a step records just what the general path does, whatever interrupts it and when."""

import contextlib
import json

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.recording import record
from support.training import data, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepscope
from stepscope.probe.budget import Budget
from stepscope.probe.torch import routine
from stepscope.probe.torch.gradients import Gradients

ODDITIES = [
    "evaluate", "evaluate in the middle", "accumulate", "no zero_grad", "zero in place", "no step", "step twice",
    "discard", "clip late", "clip twice", "clip part", "nan input", "nan backward", "spike", "other line", "closure",
    "forward raises", "backward raises", "eval mode", "second optimizer", "teacher", "stop after forward",
    "stop after backward", "trace", "new optimizer",
]  # fmt: skip


def fail(*args):
    raise ZeroDivisionError


def train(oddities, clip, with_loader):
    (inputs, labels), model, teacher = data(14 * 16), mlp(), nn.Linear(20, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    feed = DataLoader(TensorDataset(inputs, labels), 16)
    for number, (batch, targets) in enumerate(feed if with_loader else list(feed)):
        odd = oddities.get(number)
        model.train(odd != "eval mode")
        if odd == "new optimizer":
            optimizer = torch.optim.SGD(model.parameters(), 0.03)
        if odd != "no zero_grad":
            optimizer.zero_grad(set_to_none=odd != "zero in place")
        if odd in ("evaluate", "teacher"):
            with torch.no_grad():
                F.cross_entropy(model(inputs), labels) if odd == "evaluate" else teacher(batch)
        if odd == "trace":
            torch.jit.trace(model, batch, check_trace=False)
        with contextlib.suppress(ZeroDivisionError), contextlib.ExitStack() as hooks:
            if odd == "forward raises":
                hooks.enter_context(model[2].register_forward_hook(fail))
            for _ in range(2 if odd == "accumulate" else 1):
                scores = model(batch * torch.inf if odd == "nan input" else batch)
                if odd == "stop after forward":
                    return
                if odd == "backward raises":
                    scores.register_hook(fail)
                loss = F.cross_entropy(scores, targets) * (100 if odd == "spike" else 1)
                loss = loss + (scores * 0).sqrt().sum() if odd == "nan backward" else loss
                if odd == "evaluate in the middle":
                    with torch.no_grad():
                        teacher(batch)
                stepscope.log(early=number)
                if odd == "other line":
                    loss.backward()
                    continue
                loss.backward()
            if odd == "stop after backward":
                return
            for _ in range(2 if odd == "clip twice" else clip):
                nn.utils.clip_grad_norm_((model[0] if odd == "clip part" else model).parameters(), 0.3)
            if odd == "discard":
                optimizer.zero_grad()
            if odd == "second optimizer":
                torch.optim.SGD(model.parameters(), 0.02).step()
            for _ in range({"no step": 0, "step twice": 2}.get(odd, 1)):
                optimizer.step(*([lambda: None] if odd == "closure" else []))
            if odd == "clip late":
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            stepscope.log(late=number)


def recorded(with_routine, with_norm, *arguments):
    taken = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routine, "ALLOWANCE_SECONDS", 1e9 if with_routine else -1)
        patch.setattr(routine, "PAUSE_STEPS", 0)
        patch.setattr(Budget, "steps_in", lambda *_: 100)
        patch.setattr(Gradients, "affords_norm", lambda self: with_norm)
        original = routine.Routine.after_optimizer
        patch.setattr(routine.Routine, "after_optimizer", lambda self: (taken.append(1), original(self)))
        run = record(lambda: train(*arguments), stats_every=9).run
    steps = run.steps()
    phases = steps.filter(like="_ms")
    assert phases.iloc[:, 1:].sum(axis=1).tolist() == pytest.approx(phases["duration_ms"].tolist())
    events = run._store.frame("events").drop(columns="time")
    events = events[events["kind"] != "memory"].reset_index(drop=True)  # A census depends on this process's heap.
    tables = (
        steps.drop(columns=[*phases, "time", "memory_bytes"]).sort_values(["mode", "step"], ignore_index=True),
        run.scalars().drop(columns="time").sort_values(["mode", "step", "name", "value"], ignore_index=True),
        run.stats().drop(columns=["histogram", "shape"]),
        events.assign(data=[json.dumps({**json.loads(text), "serial": 0}) for text in events["data"]]),
    )
    return tables, len(taken)


def assert_same(oddities, clip=0, with_loader=False, with_norm=True):
    (general, none), (cheap, taken) = (recorded(on, with_norm, oddities, clip, with_loader) for on in (False, True))
    for expected, found in zip(general, cheap, strict=True):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-5)
    assert none == 0
    return taken


@pytest.mark.parametrize("with_loader", [False, True])
@pytest.mark.parametrize(("clip", "with_norm"), [(0, True), (0, False), (1, False)])
def test_ordinary_steps_take_the_routine(clip, with_norm, with_loader):
    assert assert_same({}, clip, with_loader, with_norm) >= 8


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("oddity", ODDITIES)
def test_each_oddity_is_recorded_as_the_general_path_would(oddity):
    assert assert_same({6: oddity}, clip=oddity.startswith("clip")) >= 1


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=max(25, settings().max_examples // 10))
@example({3: "no step", 4: "no zero_grad"}, 0, True)
@given(st.dictionaries(st.integers(3, 12), st.sampled_from(ODDITIES), max_size=3), st.integers(0, 1), st.booleans())
def test_so_is_any_mix_of_them(oddities, clip, with_loader):
    assert_same(oddities, clip, with_loader)
