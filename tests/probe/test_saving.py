"""Whole tensors: which are saved, that every bit survives, and what happens when there is no room."""

import collections
import os
import shutil
import threading

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import warnings_in
from support.recording import record
from support.tensors import FLOATS, WHOLE, assert_agrees, tensors
from support.training import batches, data, fit, mlp, seed
from torch import nn

from stepscope import StepscopeError
from stepscope.probe import session, vault


def saved(watched, *columns):
    return sorted(set(watched.run.tensors()[list(columns)].itertuples(index=False, name=None)))


def saved_steps(watched):
    return [step for (step,) in saved(watched, "step")]


def bits(tensor):
    return bytes(tensor.detach().clone(memory_format=torch.contiguous_format).untyped_storage())


class Echo(nn.Linear):
    def forward(self, *tensors):
        return self.weight.sum()


def record_as_inputs(*tensors):
    def train():
        model = Echo(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for tensor in tensors:
            optimizer.zero_grad()
            model(tensor).backward()
            optimizer.step()

    return record(train, save=["inputs"], save_every=1, stats_every=1).run


@settings(max_examples=max(30, settings().max_examples // 10))
@given(st.lists(tensors(), min_size=10, max_size=10))
def test_statistics_agree_with_float64_numpy_on_the_saved_tensors(given_tensors):
    run = record_as_inputs(*given_tensors)
    for tensor, row in zip(given_tensors, run.stats(kind="input").itertuples(), strict=True):
        array = run.tensor(row.name, row.step)
        assert (array.dtype.name, array.tobytes()) == (str(tensor.dtype)[6:], bits(tensor))
        assert_agrees(row, array)


RARE = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "complex64", "complex128", "uint16", "uint64"]


@pytest.mark.parametrize("dtype", [*FLOATS, *WHOLE[:-1], *(getattr(torch, name) for name in RARE)], ids=str)
def test_every_dtype_keeps_its_bits_and_safetensors_reads_the_file(dtype):
    tensor = torch.arange(256, dtype=torch.uint8).view(dtype).view(2, -1)
    run = record_as_inputs(tensor)
    array = run.tensor("input[0]")
    assert (array.dtype.name, array.shape, array.tobytes()) == (str(dtype)[6:], tensor.shape, bytes(range(256)))
    (theirs,) = safetensors.torch.load_file(next(run.path.glob("tensors/*/*"))).values()
    assert bits(theirs) == bytes(range(256)) and theirs.dtype == (torch.uint8 if dtype is torch.complex128 else dtype)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("weights", {"weight": {"0.weight", "2.weight"}}),
        ("biases", {"weight": {"0.bias", "2.bias"}}),
        ("gradients", {"gradient": {"2.weight", "2.bias"}}),
        ("activations", {"activation": {"0", "1", "2"}}),
        ("inputs", {"input": {"input[0]"}}),
        ("losses", {"loss": {"loss"}, "prediction": {"cross_entropy"}, "label": {"cross_entropy"}}),
        (r"^2\b(?!.b)", {"weight": {"2.weight"}, "gradient": {"2.weight"}, "activation": {"2"}}),
    ],
)
def test_what_a_selection_holds(select, expected):
    def train():
        model = nn.Sequential(nn.Linear(20, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 10))
        fit(model, 12, torch.optim.Adam(model[2].parameters()))

    watched = record(train, save=[select], save_every=5, stats_every=1000)
    assert saved_steps(watched) == [0, 5, 10]
    for _, rows in watched.run.tensors().groupby("step"):
        assert {kind: {n.partition("@")[0] for n in own["name"]} for kind, own in rows.groupby("kind")} == expected


@pytest.mark.parametrize("fused", [False, True])
def test_each_is_taken_at_the_right_moment_unscaled_and_unclipped(fused):
    def train():
        seed()
        model = nn.Sequential(nn.Linear(20, 8), nn.ReLU(inplace=True), nn.Linear(8, 10))
        optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
        for inputs, labels in batches(4):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            scaler.scale(loss).backward()
            weight, gradient = model[0].weight.detach().clone(), model[0].weight.grad / scaler.get_scale()
            hidden = F.linear(inputs, weight, model[0].bias.detach())
            if not fused:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            scaler.step(optimizer)
            scaler.update()
        return weight, gradient, hidden, loss

    run, result, _ = record(train, save=["."], save_every=3, stats_every=1000)
    found = run.tensor("0.weight"), run.tensor("0.weight", 3, kind="gradient"), run.tensor("0", 3), run.tensor("loss")
    assert [array.tobytes() for array in found] == [bits(tensor) for tensor in result]


def test_modes_step_lists_and_workers():
    def train():
        (inputs, labels), model = data(8), mlp()
        for _ in range(3):
            fit(model, 3)
            with torch.no_grad():
                losses = [F.cross_entropy(model(inputs * n), labels).item() for n in (1, 2)]
                model(inputs)
        return losses

    save = [
        {"select": ["^4$", "losses"], "modes": ["eval"], "every": 5},
        {"select": "inputs", "modes": "predict", "steps": [1]},
        {"select": "biases", "steps": [2, 7], "workers": ["main"]},
        {"select": "weights", "workers": [1]},
    ]
    watched = record(train, save=save)
    expected = [("eval", step, kind) for step in (0, 5) for kind in ("activation", "label", "loss", "prediction")]
    assert saved(watched, "mode", "step", "kind") == [
        *expected, ("predict", 1, "input"), ("train", 2, "weight"), ("train", 7, "weight"),
    ]  # fmt: skip
    assert watched.run.tensor("loss", 5, mode="eval") == watched.result[1]
    assert not [topic for topic in watched.worker.unobserved if "save" in topic]


def test_a_selection_that_matches_nothing_is_declared():
    assert "tensors to save as 'decoder'" in record(fit, save=["decoder", "biases"]).worker.unobserved


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"name": "0.wieght"}, "Did you mean '0.weight'"),
        ({"name": "0.weight", "step": 6}, "not saved at step 6. Nearest: 0, 5, 10, 15"),
        ({"name": "0.weight", "kind": "activation"}, "unknown kind for the saved tensor '0.weight'"),
        ({"name": "0.weight", "mode": "eval"}, "Choose from: train"),
    ],
)
def test_a_tensor_that_is_not_there_is_explained(arguments, told):
    with pytest.raises(StepscopeError, match=told):
        record(fit, save=["weights"], save_every=5).run.tensor(**arguments)


def test_a_run_with_no_tensors_says_how_to_get_them():
    with pytest.raises(StepscopeError, match="--save"):
        record(fit).run.tensor("0.weight")


def test_a_file_that_is_cut_short_is_skipped_with_a_warning():
    watched = record(fit, save=["weights"], save_every=10)
    path = max(watched.run.path.glob("tensors/*/*"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="cut short"):
        assert saved_steps(watched) == [0]


def test_the_disk_budget_thins_the_oldest_first_spares_listed_steps_and_says_so(capsys):
    save = ["weights", {"select": "weights", "steps": [3]}]
    watched = record(lambda: fit(steps=100), save=save, save_every=1, stats_every=1000, disk_budget_gb=5e-4)
    steps = saved_steps(watched)
    assert sum(path.stat().st_size for path in watched.run.path.glob("tensors/*/*")) <= 5e5
    assert 3 in steps and steps[-8:] == list(range(92, 100)) and len(steps) > 15
    assert len([step for step in steps if step < 50]) < len([step for step in steps if step >= 50])
    assert len(watched.steps()) == 100
    (warning,) = warnings_in(capsys.readouterr().err)
    assert "thinned" in warning and "disk_budget_gb" in warning
    assert f"{100 - len(steps)} because" in watched.worker.unobserved["some saved tensors"]
    with pytest.raises(StepscopeError, match="step 1 were dropped, because the run reached its disk budget"):
        watched.run.tensor("0.weight", 1)


def test_room_is_left_for_the_scripts_checkpoints(monkeypatch, capsys):
    usage = collections.namedtuple("usage", "total free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(10**12, vault.RESERVE_BYTES))
    watched = record(fit, save=["weights"], save_every=1)
    assert saved_steps(watched) == [] and len(watched.steps()) == 20
    (warning,) = warnings_in(capsys.readouterr().err)
    assert "nearly full" in warning


def test_a_stuck_disk_bounds_the_queue_and_never_holds_the_training(monkeypatch, capsys):
    answer, write = threading.Event(), vault.replace_with_pieces
    monkeypatch.setattr(vault, "replace_with_pieces", lambda *arguments: (answer.wait(), write(*arguments)))
    monkeypatch.setattr(vault, "QUEUE_BYTES", 100_000)
    watched = record(lambda: (fit(steps=30), answer.set()), save=["weights"], save_every=1)
    assert saved_steps(watched) == [0, 1, 2, 3]
    assert "26 because the disk was too slow" in watched.worker.unobserved["some saved tensors"]
    assert len(warnings_in(capsys.readouterr().err)) == 1


def test_names_stay_inside_the_runs_folder_and_chdir_does_no_harm(tmp_path):
    def train():
        os.chdir(tmp_path.parent)
        fit(nn.Sequential(collections.OrderedDict({"/a/b\n": nn.Linear(20, 10)})), 1)

    watched = record(train, save=["weights"])
    assert watched.run.tensor("/a/b\n.weight").shape == (10, 20)
    assert [path.name for path in watched.run.path.glob("tensors/*/*")] == ["train-000000000.safetensors"]


def test_a_program_can_read_its_own_tensors_while_it_runs():
    import stepscope

    def train():
        fit(steps=3)
        return stepscope.open(session.current.recorder.folder.path).tensor("0.weight", 2).shape

    assert record(train, save=["weights"], save_every=1).result == (64, 20)
