import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.recording import record
from support.tensors import assert_agrees, tensors
from support.training import fit, mlp
from torch import nn

from stepscope.probe.summaries import Label, stat_rows
from stepscope.probe.torch import reduce
from stepscope.probe.torch.courier import Courier


class Notes:
    def __init__(self):
        self.topics = []

    def missed(self, topic, why):
        self.topics.append(topic)


def measured(tensor, notes=None):
    summary = reduce.Reducer(notes, Courier()).summarise("weight", Label("Net", "x", 0, "Linear"), tensor)
    return summary and next(stat_rows("train", 0, [summary]))


@settings(max_examples=max(600, settings().max_examples))
@given(tensor=tensors(), chunk=st.sampled_from([500, reduce.CHUNK]))
def test_statistics_agree_with_float64_numpy(tensor, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduce, "CHUNK", chunk)
        patch.setattr(reduce, "PIECE", min(chunk, reduce.PIECE))
        row = measured(tensor)

    assert_agrees(row, tensor.to(torch.float64).numpy())


def test_the_sample_favours_no_column():
    tensor = torch.zeros(2048, 1024)
    tensor[:, 1::2] = 1
    assert measured(tensor).zero_share == pytest.approx(0.5, abs=0.02)


def test_a_large_tensor_needs_little_extra_memory():
    tensor = torch.ones(20_000_000, dtype=torch.bfloat16).view(5000, 4000)[:, :3999]
    with torch.profiler.profile(profile_memory=True) as profile:
        row = measured(tensor)
    assert row.norm == pytest.approx(tensor.numel() ** 0.5)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= 4 * reduce.CHUNK


def test_sparse_and_complex_tensors():
    huge = torch.sparse_coo_tensor([[0, 0, 5]], [1.0, 2.0, 4.0], (10**12,), check_invariants=True)
    assert (measured(huge).norm, measured(huge).elements) == (5.0, 2)
    assert measured(torch.tensor([3 + 4j]).conj()).norm == pytest.approx(5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        lambda: torch.ones(3, device="meta"),
        lambda: torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        nn.UninitializedParameter,
    ],
)
def test_what_cannot_be_read_is_skipped_by_name(make):
    notes = Notes()
    assert measured(make(), notes) is None
    assert len(notes.topics) == 1


def test_each_kind_is_of_the_right_tensor_at_the_right_moment():
    def train():
        model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(inplace=True), nn.Linear(64, 10))
        before = model[0].weight.detach().clone()
        fit(model, 1)
        return before, model[0].weight.detach() - before, model[0].weight.grad

    watched = record(train)
    for kind, tensor in zip(("weight", "update", "gradient"), watched.result, strict=True):
        row = watched.stats(kind).loc["0.weight"]
        assert (row["norm"], row["max"]) == pytest.approx((tensor.norm().item(), tensor.max().item()))
    activations = watched.stats("activation")
    assert activations.index.tolist() == ["0", "1", "2"]
    assert activations["min"]["0"] < 0 == activations["min"]["1"]


def test_the_update_of_a_large_model_is_estimated_and_says_so():
    def train():
        model = nn.Sequential(nn.Linear(20, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 10))
        before = model[1].weight.detach().clone()
        fit(model, 1)
        return (model[1].weight - before).norm().item()

    watched = record(train)
    updates = watched.stats("update")
    assert updates.index[~updates["exact"]].tolist() == ["1.weight"]
    assert updates["norm"]["1.weight"] == pytest.approx(watched.result, rel=0.1)


def test_a_run_full_of_nans_still_gives_strict_json():
    def train():
        model = mlp()
        model[0].weight.data[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
        fit(model, 3)

    def refuse(constant):
        raise AssertionError(constant)

    watched = record(train)
    assert watched.stats("weight", 0).loc["0.weight", ["nan", "pos_inf", "neg_inf"]].tolist() == [1, 1, 1]
    texts = [*watched.run._store.frame("events")["data"], *(p.read_text() for p in watched.run.path.rglob("*.json"))]
    assert len([json.loads(text, parse_constant=refuse) for text in texts]) > 4
    assert watched.run.findings[0].evidence["phase"] == "weights"
