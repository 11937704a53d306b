"""Programs for smdebug. They run under the original and under ours, so they import nothing of stepscope."""

import json
import os

import numpy as np
import smdebug.pytorch as smd
import torch
import torch.nn.functional as F
from smdebug import modes
from torch import nn

EVERY_STEP = {"save_config": smd.SaveConfig(save_interval=1)}
ALL_REDUCTIONS = ["min", "max", "mean", "std", "variance", "sum", "prod"]
SET_UPS = {}


def set_up(program):
    SET_UPS[program.__name__] = program
    return program


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


def watched(hook, model=None, loss=None):
    model, loss = model or MLP(), loss or nn.CrossEntropyLoss()
    hook.register_module(model)
    hook.register_loss(loss)
    return model, loss


def train(model, loss, steps, shape=(5, 4), dtype=torch.float32):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(torch.randn(shape).to(dtype)), torch.randint(3, shape[:1])).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model, loss, steps):
    for _ in range(steps):
        loss(model(torch.randn(5, 4)), torch.randint(3, (5,)))


def run(hook, steps=5):
    train(*watched(hook), steps)
    hook.close()


@set_up
def only_losses(out):
    run(smd.Hook(out), 502)


@set_up
def convolutions(out):
    layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2))
    hook = smd.Hook(out, save_all=True, save_config=smd.SaveConfig(save_interval=3))
    train(*watched(hook, nn.Sequential(layers, nn.Flatten(), nn.Linear(18, 3))), 8, (4, 1, 8, 8))
    hook.close()


@set_up
def listed_steps_and_a_range(out):
    config = smd.SaveConfig(save_interval="4", start_step=5, end_step=16, save_steps=[1, 18])
    run(smd.Hook(out, save_config=config, include_collections=["weights", "gradients"], include_regex="act"), 22)


@set_up
def three_modes(out):
    schedules = {modes.TRAIN: 2, modes.EVAL: 1, modes.PREDICT: 3}
    config = smd.SaveConfig({mode: smd.SaveConfigMode(save_interval=n) for mode, n in schedules.items()})
    hook = smd.Hook(out, save_config=config, include_collections=["weights", "biases", "gradients"])
    model, loss = watched(hook)
    for _ in range(2):
        for mode, loop, steps in ((modes.TRAIN, train, 3), (modes.EVAL, train, 2), (modes.PREDICT, evaluate, 4)):
            hook.set_mode(mode)
            loop(model, loss, steps)
    hook.close()


@set_up
def every_reduction(out):
    reductions = smd.ReductionConfig(ALL_REDUCTIONS, ALL_REDUCTIONS, ["l1", "l2"], ["l1", "l2"])
    chosen = {"include_collections": ["weights", "gradients"], "include_regex": ["_output_"]}
    run(smd.Hook(out, reduction_config=reductions, **chosen, **EVERY_STEP), 2)


@set_up
def collections_of_their_own(out):
    hook = smd.Hook(out, include_collections=["weights", "layers", "shapes", "first"], **EVERY_STEP)
    model = MLP()
    hook.get_collection("weights").save_config = {modes.GLOBAL: smd.SaveConfigMode(save_interval=3)}
    hook.get_collection("layers").add_module_tensors(model.act, inputs=True)
    hook.get_collection("shapes").include(["fc2_output"])
    hook.get_collection("shapes").reduction_config = smd.ReductionConfig(save_shape=True)
    hook.get_collection("unsaved").include("fc2")
    maxima, even = smd.ReductionConfig(abs_reductions=["max"]), smd.SaveConfig(save_interval=2)
    hook.add_collection(smd.Collection("first", ["^MLP_fc1"], ["MLP_input_0"], maxima, even))
    train(*watched(hook, model), 7)
    hook.close()


@set_up
def from_json(out):
    config = {
        "LocalPath": out,
        "HookParameters": {"save_interval": "4", "eval.save_interval": "1", "include_regex": "act, MLP_output"},
        "CollectionConfigurations": [
            {"CollectionName": "weights", "CollectionParameters": {"save_steps": "1,2", "reductions": "mean,l2_norm"}},
            {"CollectionName": "gradients", "CollectionParameters": {"train.save_interval": 3, "start_step": "1"}},
            {"CollectionName": "biases", "CollectionParameters": None},
        ],
    }
    with open(f"{out}.json", "w") as file:
        json.dump(config, file)
    smd.del_hook()
    hook = smd.get_hook(f"{out}.json", create_if_not_exists=True)
    model, loss = watched(hook)
    hook.set_mode(modes.TRAIN)
    train(model, loss, 7)
    hook.set_mode(modes.EVAL)
    evaluate(model, loss, 2)
    hook.close()


@set_up
def values_of_the_script(out):
    hook, model = smd.Hook(out, include_regex=["extra"], **EVERY_STEP), MLP()
    hook.register_module(model)
    for step in range(4):
        hook.save_tensor("before", [step, 2.5])
        output = model(torch.randn(5, 4))
        loss = F.cross_entropy(output, torch.randint(3, (5,)))
        hook.record_tensor_value("nll_loss", loss)
        hook.record_tensor_value("extra", output.argmax(1))
        hook.record_tensor_value("unmatched", output)
        hook.save_tensor("between", output.detach() > 0)
        hook.save_tensor("number", step)
        loss.backward()
        hook.save_scalar("count", step)
        hook.save_scalar("rate", 0.1 / (step + 1), sm_metric=True)
        hook.save_scalar("tensor", loss.detach() * 2)
    hook.close()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.act = nn.Embedding(3, 4), nn.LSTM(4, 4, batch_first=True), nn.Tanh()
        self.frozen, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        states, _ = self.rnn(self.embed((x > 0).long()))
        return self.head(self.act(self.frozen(self.act(states[:, -1]))))


@set_up
def reused_tied_and_frozen_layers(out):
    hook = smd.Hook(out, save_all=True, **EVERY_STEP)
    train(*watched(hook, Recurrent()), 3)
    hook.close()


@set_up
def attention(out):
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    hook = smd.Hook(out, save_all=True, **EVERY_STEP)
    train(*watched(hook, nn.Sequential(block, nn.Flatten(), nn.Linear(8, 3))), 2, (5, 2, 4))
    hook.close()


@set_up
def loss_as_a_module(out):
    hook, model, loss = smd.Hook(out, save_all=True, **EVERY_STEP), MLP(), nn.CrossEntropyLoss()
    hook.register_hook(model)
    hook.register_hook(loss)
    train(model, loss, 3)
    hook.close()


@set_up
def two_models(out):
    hook, generator, critic = smd.Hook(out, save_all=True, **EVERY_STEP), nn.Linear(2, 4), MLP()
    hook.register_module(generator)
    hook.register_module(critic)
    for _ in range(3):
        loss = critic(generator(torch.randn(5, 2))).mean()
        hook.record_tensor_value("g_loss", loss)
        loss.backward()
    hook.close()


@set_up
def accumulation_with_a_scaler(out):
    hook, scaler = smd.Hook(out, include_collections=["gradients"], **EVERY_STEP), torch.amp.GradScaler("cpu")
    model, loss = watched(hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(3):
            scaler.scale(loss(model(torch.randn(5, 4)), torch.randint(3, (5,)))).backward()
        scaler.step(optimizer)
        scaler.update()
    hook.close()


@set_up
def half_precision(out):
    hook = smd.Hook(out, save_all=True, **EVERY_STEP)
    train(*watched(hook, MLP().half()), 2, dtype=torch.float16)
    hook.close()


@set_up
def channels_last(out):
    hook = smd.Hook(out, save_all=True, **EVERY_STEP)
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(8, 3)).to(memory_format=torch.channels_last)
    train(*watched(hook, model), 2, (5, 2, 3, 3))
    hook.close()


@set_up
def data_parallel(out):
    hook = smd.Hook(out, save_all=True, **EVERY_STEP)
    train(*watched(hook, nn.DataParallel(MLP())), 2)
    hook.close()


class Saliency(smd.Hook):
    def forward_hook(self, module, inputs, outputs):
        name = module._module_name
        self._write_inputs(name, inputs)
        outputs.register_hook(self.backward_hook(f"{name}_output"))
        self._write_outputs(name, outputs)
        self.last_saved_step = self.step


@set_up
def a_subclass(out):
    config = smd.SaveConfig({modes.PREDICT: smd.SaveConfigMode(save_interval=1)})
    hook, model = Saliency(out, save_config=config, include_regex=".*bias|.*MLP_input|.*image|.*fc2_output"), MLP()
    hook.register_module(model)
    hook.set_mode(modes.PREDICT)
    for _ in range(3):
        image = torch.randn(1, 4, requires_grad=True)
        image.register_hook(hook.backward_hook("image"))
        model(image).max().backward()
    hook.close()


@set_up
def never_closed(out):
    hook = smd.Hook(out, include_collections=["biases"], **EVERY_STEP)
    train(*watched(hook), 4)


@set_up
def dry_run(out):
    run(smd.Hook(out, dry_run=True, save_all=True))


def _rank(rank, out, include_workers):
    torch.distributed.init_process_group("gloo", f"file://{os.path.abspath(out)}.group", rank=rank, world_size=2)
    hook = smd.Hook(out, save_all=True, include_workers=include_workers, save_config=smd.SaveConfig(save_interval=2))
    model = nn.parallel.DistributedDataParallel(MLP())
    torch.manual_seed(rank)
    train(*watched(hook, model), 5)
    torch.distributed.barrier()
    if rank:  # The original's ranks race for one file if they close together.
        torch.distributed.barrier()
    hook.close()
    if not rank:
        torch.distributed.barrier()


def _two_ranks(*arguments):
    torch.multiprocessing.start_processes(_rank, arguments, nprocs=2, start_method="fork")


@set_up
def ddp_with_all_workers(out):
    _two_ranks(out, "all")


@set_up
def ddp_with_one_worker(out):
    _two_ranks(out, "one")


def plain(value):
    array = np.asarray(value)
    return {"dtype": str(array.dtype), "shape": list(array.shape), "values": array.astype(float).ravel().tolist()}


def outcome(question, *arguments, **options):
    try:
        answer = question(*arguments, **options)
    except Exception as error:
        return type(error).__name__
    return plain(answer) if isinstance(answer, (np.ndarray, np.generic)) else answer


def answers(out):
    """All that a trial says of a run."""
    trial = smd.create_trial(out)
    steps = trial.steps()
    asked = sorted({*steps, 1, 2, 600})
    found = {
        "steps": {mode.name: trial.steps(mode) for mode in modes},
        "modes": sorted(mode.name for mode in trial.modes()),
        "places": {step: [str(part) for part in trial.mode_modestep(step)] for step in asked},
        "passed": {step: trial.has_passed_step(step).name for step in asked},
        "ending": [trial.loaded_all_steps, trial.last_complete_step, trial.num_workers, trial.workers()],
        "names": trial.tensor_names(),
        "names by step": {step: trial.tensor_names(step=step) for step in steps},
        "names by mode": {mode.name: trial.tensor_names(mode=mode) for mode in trial.modes()},
        "collections": {name: trial.tensor_names(collection=name) for name in trial.collections()},
        "regexes": {name: collection.include_regex for name, collection in trial.collections().items()},
    }
    for name in trial.tensor_names():
        tensor = trial.tensor(name)
        found[f"steps of {name}"] = {mode.name: tensor.steps(mode) for mode in modes}
        for step in asked:
            found[f"workers of {name} at {step}"] = workers = outcome(lambda: sorted(tensor.workers(step)))  # noqa: B023
            for worker in [None, *workers, "worker_9"] if isinstance(workers, list) else [None]:
                told = [outcome(ask, step, worker=worker) for ask in (tensor.value, tensor.shape)]
                saved = outcome(tensor.reduction_values, step, worker=worker)
                told += [saved if isinstance(saved, str) else {str(key): plain(saved[key]) for key in saved}]
                found[f"{name} at {step} of {worker}"] = told
    return found
