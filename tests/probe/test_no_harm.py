"""Watching changes nothing: not a bit of the result, not an object, not an exception, not a warning."""

import copy
import gc
import pickle
import threading
import traceback
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import commands
from support.recording import attached, record
from support.training import batches, data, fingerprint, fit, mlp, seed
from torch import nn
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(5, 16)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
        self.head = nn.Linear(16, 10)

    def forward(self, inputs):
        return self.head(self.layers(self.embed(inputs.view(-1, 4, 5))).mean(1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv1d(1, 4, 3), nn.Conv1d(4, 4, 3, padding=1), nn.Linear(72, 10)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, inputs):
        skip = self.relu(self.first(inputs[:, None]))
        out = self.second(skip)
        out += skip
        return self.head(F.relu(out, inplace=True).flatten(1))


MODELS = {
    "batch norm and dropout": lambda: mlp(nn.BatchNorm1d(64), nn.Dropout(0.3)),
    "spectral norm": lambda: mlp(parametrizations.spectral_norm(nn.Linear(64, 64))),
    "weight norm": lambda: mlp(parametrizations.weight_norm(nn.Linear(64, 64))),
    "transformer": Encoder,
    "in place": Residual,
    "lazy": lambda: mlp(nn.LazyLinear(64), nn.LazyBatchNorm1d()),
}


def train_and_evaluate(build, spoil=False):
    inputs, labels = data(256)
    model = build()
    model(inputs[:2])
    optimizer = torch.optim.AdamW(model.parameters())
    seen = []
    for epoch in range(2):
        model.train()
        for batch, targets in DataLoader(TensorDataset(inputs, labels), 64, shuffle=True):
            optimizer.zero_grad()
            scores = model(batch * float("inf") if spoil and epoch else batch)
            loss = F.cross_entropy(scores, targets)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            seen.append(loss.detach().numpy().tobytes())
        model.eval()
        with torch.inference_mode():
            seen.append(F.cross_entropy(model(inputs), labels).numpy().tobytes())
    return seen, fingerprint(model)


@pytest.mark.parametrize("spoil", [False, True], ids=["finite", "with a NaN replayed"])
@pytest.mark.parametrize("name", MODELS)
def test_results_are_bit_identical(name, spoil):
    plain = train_and_evaluate(MODELS[name], spoil)
    watched = record(lambda: train_and_evaluate(MODELS[name], spoil), stats_every=1)
    assert watched.result == plain
    assert len(watched.steps()) == 8
    assert watched.stats("activation")["step"].nunique() == 8
    assert watched.alarms == (["non_finite"] if spoil else [])


def test_the_replay_of_a_nan_runs_forward_once_more_unless_switched_off():
    calls = []

    class Rooted(nn.Linear):
        def forward(self, inputs):
            calls.append(1)
            self.count = getattr(self, "count", 0) + 1
            return super().forward(inputs).sqrt()

    def train():
        calls.clear()
        model = Rooted(20, 10)
        fit(model, 3)
        return len(calls), model.count

    assert record(train).result == (4, 3)
    assert record(train, nan_replay=False).result == (3, 3)


def test_outputs_are_the_same_objects_and_forward_runs_once():
    made = []

    class Odd(nn.Linear):
        def forward(self, *, inputs):
            made.append({"scores": super().forward(inputs), "rest": (None, iter([1, 2]), "text")})
            return made[-1]

    with attached():
        output = Odd(2, 2)(inputs=torch.ones(2))
    assert len(made) == 1 and output is made[0]
    assert list(output["rest"][1]) == [1, 2]


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
@pytest.mark.parametrize("place", ["forward", "backward", "dataset", "closure"])
def test_the_scripts_exception_arrives_unchanged_and_recording_goes_on(place, error):
    def fail(*args):
        raise error

    def failing_step():
        model = mlp()
        if place == "forward":
            model[2].forward = fail
        if place == "dataset":
            next(iter(DataLoader([1], collate_fn=fail)))
        scores = model(torch.ones(2, 20))
        if place == "backward":
            scores.register_hook(fail)
        scores.sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step(fail)

    def frames():
        with pytest.raises(type(error)) as caught:
            failing_step()
        assert caught.value is error
        listed = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        error.__traceback__ = None
        return listed

    plain = frames()
    watched = record(lambda: (frames(), fit(steps=3)))
    assert watched.result[0] == plain
    assert watched.steps()["loss"].tolist()[-2:] == pytest.approx(watched.result[1][-2:])


def test_warnings_are_the_same_and_name_the_same_lines():
    def train():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = nn.Linear(3, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            used_up = model.parameters()
            for _ in range(2):
                optimizer.zero_grad()
                F.mse_loss(model(torch.ones(4, 3)), torch.ones(4)).backward()
                nn.utils.clip_grad_norm_(used_up, 1.0)
                optimizer.step()
                scheduler.step()
        return [(str(warning.message), warning.filename, warning.lineno) for warning in caught]

    plain = train()
    assert len(plain) >= 2
    assert record(train).result == plain


def test_the_scripts_own_modes_stay_in_order():
    seen = []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def train():
        seen.clear()
        model = nn.Linear(20, 10)
        for inputs, labels in batches(3):
            with Counting():
                scores = model(inputs)
            with torch.device("cpu"):
                scores = scores + model(inputs)
            with Counting():
                F.cross_entropy(scores, labels).backward()
        return len(seen), torch._C._len_torch_function_stack()

    assert record(train).result == train() == (9, 0)


def test_a_model_saved_in_mid_run_loads_without_stepscope():
    def train():
        model = mlp()
        fit(model, 2)
        model(torch.ones(1, 20))
        torch.save(model, "model.pt")
        return pickle.dumps(model), pickle.loads(pickle.dumps(nn.utils.clip_grad_norm_))

    assert b"stepscope" not in record(train).result[0]
    check = "import sys, torch; sys.modules['stepscope'] = None; print(torch.load('model.pt', weights_only=False)[0])"
    assert commands.python("-c", check).stdout.startswith("Linear(")


def test_a_copy_of_the_model_adds_nothing_to_the_original():
    def train():
        model = mlp()
        fit(model, 2)
        twin = copy.deepcopy(model)
        with torch.no_grad():
            twin(torch.ones(1, 20))
        return list(twin.state_dict())

    watched = record(train)
    assert watched.result == list(mlp().state_dict())
    assert watched.steps("predict")["model"].tolist() == ["Sequential#2"]
    assert set(watched.run.stats()["model"]) == {"Sequential"}


def test_parameters_can_still_be_swapped():
    def train():
        model = mlp()
        fit(model, 3)
        model.zero_grad()
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros_like(parameter)))
        return model[0].weight.abs().sum().item()

    assert record(train).result == 0


def test_nothing_is_kept_alive():
    def train():
        seed()
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        held = []
        model[1].register_forward_hook(lambda module, inputs, output: held.append(weakref.ref(output)))
        for inputs, labels in batches(3):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        held += [weakref.ref(each) for each in (model, optimizer, inputs, model[0].weight)]
        del model, optimizer, inputs
        return [reference() is None for reference in held]

    train()  # torch's first optimizer imports modules, whose frames hold on to it.
    gc.disable()
    try:
        assert record(train).result == [True] * 7
    finally:
        gc.enable()


def test_detaching_restores_everything():
    def state():
        from torch.optim import optimizer
        from torch.utils.data import dataloader

        owners = (nn.Module, torch.Tensor, torch.autograd, nn.utils, nn.utils.clip_grad, torch.amp.GradScaler)
        owners += (DataLoader, dataloader._BaseDataLoaderIter, torch.optim.Optimizer, torch._dynamo.eval_frame)
        patched = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
        hooks = len(optimizer._global_optimizer_pre_hooks), len(optimizer._global_optimizer_post_hooks)
        return patched, hooks, torch._C._len_torch_function_stack(), threading.active_count()

    fit(steps=1)
    before = state()
    with attached():
        fit(steps=1)
        mlp()(torch.ones(1, 20))
        assert state() != before
    assert state() == before
