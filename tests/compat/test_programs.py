"""Programs of the kinds that smdebug's users wrote, with the values that they expect."""

import shutil

import numpy as np
import pytest
import smdebug.pytorch as smd
import torch
import torch.nn.functional as F
from smdebug import modes
from smdebug.trials import create_trial
from support.commands import python, write
from support.hooks import LOSS, MLP, batch, train
from torch import nn

CHOSEN = ".*bn|.*bias|.*downsample|.*ResNet_input|.*image|.*fc_output"


class Net(nn.Module):
    def __init__(self, relus):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 2)
        self.fc1, self.fc2 = nn.Linear(2, 5), nn.Linear(5, 3)
        self.pool1, self.pool2 = nn.MaxPool2d(2), nn.MaxPool2d(2)
        self.flatten, self.relu0, self.relu1, self.relu2 = nn.Flatten(), *relus

    def forward(self, x):
        x = self.pool2(self.relu1(self.conv2(self.pool1(self.relu0(self.conv1(x))))))
        return self.fc2(self.relu2(self.fc1(self.flatten(x)))).log_softmax(1)


def train_listed_steps(model):
    hook = smd.Hook("run", save_config=smd.SaveConfig(save_steps=[0, 1, 5]), save_all=True, include_workers="one")
    hook.register_module(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for _ in range(10):
        optimizer.zero_grad()
        F.nll_loss(model(torch.rand(4, 1, 8, 8)), torch.zeros(4).long()).backward()
        optimizer.step()
    return hook


@pytest.mark.parametrize(("wrap", "names"), [(lambda model: model, 38), (nn.DataParallel, 40)])
def test_a_run_is_read_before_its_hook_is_closed(wrap, names):
    # 8 parameters and their gradients, and the input and output of 10 layers and of the model.
    train_listed_steps(wrap(Net([nn.ReLU() for _ in range(3)])))
    trial = create_trial("run")
    assert (trial.steps(), len(trial.tensor_names())) == ([0, 1, 5], names)


def test_one_relu_that_runs_three_times_has_six_names():
    train_listed_steps(Net([nn.ReLU()] * 3))
    trial = create_trial("run")
    assert trial.steps() == [0, 1, 5]
    assert trial.tensor_names(regex="relu.*") == [f"relu0_{side}_{n}" for side in ("input", "output") for n in range(3)]


def test_a_single_process_is_worker_0():
    hook = train_listed_steps(Net([nn.ReLU()] * 3))
    hook._cleanup()
    trial = create_trial(path="run")
    assert (hook._get_worker_name(), trial.workers(), len(trial.steps())) == ("worker_0", ["worker_0"], 3)


@pytest.mark.parametrize("closes", [False, True])
def test_programs_reuse_a_folder_that_they_delete(closes, capfd):
    for _ in range(2):
        hook = train_listed_steps(Net([nn.ReLU()] * 3))
        if closes:
            hook.close()
        assert create_trial("run").steps() == [0, 1, 5]
        shutil.rmtree("run")
    hook.close()
    assert not hook._output.folder.path.exists()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", [LOSS, "nll_loss_output_0"])
def test_the_loss_is_saved_from_a_module_or_a_function(name):
    model, hook, criterion = MLP(), smd.Hook("run", save_config=smd.SaveConfig(save_interval=1)), nn.CrossEntropyLoss()
    hook.register_module(model)
    hook.register_loss(criterion)
    (inputs, labels), optimizer, losses = batch(), torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = (criterion if name == LOSS else F.cross_entropy)(model(inputs), labels)
        if name != LOSS:
            hook.record_tensor_value("nll_loss", tensor_value=loss)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    hook.close()
    smd.del_hook()
    trial = create_trial("run")
    assert (trial.tensor_names(), trial.tensor_names(collection="losses"), smd.get_hook()) == ([name], [name], None)
    assert list(trial.tensor(name).values().values()) == losses
    assert losses[0] > losses[-1]


def test_a_schedule_may_name_all_four_modes():
    config = smd.SaveConfig(mode_save_configs={mode: smd.SaveConfigMode(save_interval=1) for mode in smd.modes})
    assert config == smd.SaveConfig(save_interval=1)
    assert all(config.should_save_step(mode, 7) for mode in smd.modes)


def test_epochs_of_training_and_testing_save_three_collections():
    chosen = {
        "save_config": smd.SaveConfig(save_interval=100),
        "include_collections": ["weights", "gradients", "biases"],
    }
    hook, model, loss = smd.Hook(out_dir="./smdebug_runs/job", **chosen), MLP(), nn.CrossEntropyLoss()
    hook.register_module(model)
    hook.register_loss(loss)
    for _ in range(5):
        hook.set_mode(modes.TRAIN)
        train(model, loss, 25)
        hook.set_mode(modes.EVAL)
        with torch.no_grad():
            loss(model(batch()[0]), batch()[1])
    trial = create_trial("./smdebug_runs/job")
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL), trial.steps()) == ([0, 100], [0], [0, 25, 104])
    assert [len(trial.tensor_names(collection=name)) for name in ("weights", "biases", "gradients")] == [2, 2, 4]
    assert trial.tensor("gradient/MLP_fc1.weight").steps() == [0, 104]


class RNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.i2h, self.h2o = nn.Linear(70, 20), nn.Linear(20, 10)

    def forward(self, data, last_hidden):
        hidden = self.i2h(torch.cat((data, last_hidden), 1))
        return hidden, self.h2o(hidden)


@pytest.mark.parametrize("with_loss", [True, False])
def test_each_call_of_a_cell_and_of_a_registered_loss_is_a_step(with_loss):
    rnn, criterion = RNN(), nn.MSELoss()
    hook = smd.Hook(out_dir="run", save_all=True, save_config=smd.SaveConfig(save_interval=500))
    for module in (rnn, criterion)[: 1 + with_loss]:
        hook.register_module(module)
    hidden, loss = torch.zeros(10, 20), 0
    for _ in range(5):
        hidden, output = rnn(torch.randn(10, 50), hidden)
        loss += criterion(output, torch.zeros(10, 10))
    loss.backward()
    hook.close()
    trial = create_trial("run")
    assert (trial.steps(), hook.step) == ([0], 9 if with_loss else 4)
    assert trial.tensor_names(regex="^RNN_(in|out)") == ["RNN_input_0", "RNN_input_1", "RNN_output_0", "RNN_output_1"]
    assert len(trial.tensor_names()) == 12


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.downsample = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(3, 4, 3)
        self.relu, self.fc = nn.ReLU(), nn.Linear(4, 43)

    def forward(self, x):
        return self.fc(self.relu(self.bn1(self.conv1(x)) + self.downsample(x)).mean((2, 3)))


class CustomHook(smd.Hook):
    def image_gradients(self, image):
        image.register_hook(self.backward_hook("image"))

    def forward_hook(self, module, inputs, outputs):
        name = self.module_maps[module]
        outputs.register_hook(self.backward_hook(f"{name}_output"))
        self._write_inputs(name, inputs)
        self._write_outputs(name, outputs)
        if isinstance(module, nn.BatchNorm2d):
            self._write_outputs(f"{name}.running_mean", module.running_mean)
        self.last_saved_step = self.step


def explain(model, hook):
    image = torch.randn(2, 3, 6, 6, requires_grad=True)
    hook.image_gradients(image)
    model(image).max(1).values.sum().backward()
    return image


def test_an_endpoint_records_gradients_for_each_request():
    config = smd.SaveConfig(mode_save_configs={smd.modes.PREDICT: smd.SaveConfigMode(save_interval=1)})
    hook, model = CustomHook("endpoint/tensors", save_config=config, include_regex=CHOSEN), ResNet().eval()
    hook.register_module(model)
    hook.set_mode(modes.PREDICT)
    images = [explain(model, hook) for _ in range(3)]
    trial = create_trial("endpoint/tensors")
    assert trial.steps(modes.PREDICT) == [0, 1]  # The last is open until the next request.
    assert {"gradient/bn1_output", "ResNet_bn1.bias", "bn1.running_mean_output_0"} <= set(trial.tensor_names())
    assert trial.tensor_names(regex="conv1|relu") == ["ResNet_conv1.bias", "gradient/ResNet_conv1.bias"]
    assert trial.tensor("fc_output_0").shape(1, modes.PREDICT) == (2, 43)
    np.testing.assert_array_equal(trial.tensor("gradient/image").value(1, modes.PREDICT), images[1].grad)
    np.testing.assert_array_equal(trial.tensor("ResNet_input_0").value(1, modes.PREDICT), images[1].detach())


def test_a_subclass_saves_the_first_training_step_and_each_validation_batch():
    schedules = {modes.TRAIN: smd.SaveConfigMode(save_steps=[0]), modes.EVAL: smd.SaveConfigMode(save_interval=1)}
    hook, model = CustomHook("run", save_config=smd.SaveConfig(schedules), include_regex=CHOSEN), ResNet()
    hook.register_module(model)
    for _ in range(2):
        hook.set_mode(modes.TRAIN)
        for _ in range(3):
            model.train()(torch.randn(2, 3, 6, 6).requires_grad_()).sum().backward()
        hook.set_mode(modes.EVAL)
        images = [explain(model.eval(), hook) for _ in range(2)]
    hook.close()
    trial = create_trial("run")
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL), trial.steps()) == ([0], [0, 1, 2, 3], [0, 3, 4, 8, 9])
    np.testing.assert_array_equal(trial.tensor("gradient/image").value(3, modes.EVAL), images[1].grad)


def test_a_spawned_child_imports_smdebug_after_its_parents_install():
    source = """
    import multiprocessing

    def child():
        from smdebug.core.modes import ModeKeys
        print(ModeKeys.__module__)

    if __name__ == "__main__":
        import stepscope
        stepscope.compat.install()
        multiprocessing.get_context("spawn").Process(target=child).start()
    """
    assert python(write("spawn.py", source)).stdout == "stepscope.compat.smdebug.core.modes\n"


def test_ranks_that_each_clear_the_folder_and_end_together_lose_nothing():
    source = """
    import os, shutil, stepscope, torch
    import torch.distributed as dist
    stepscope.compat.install()
    import smdebug.pytorch as smd

    def run(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=rank, world_size=2)
        for workers in ("one", "all"):
            model = torch.nn.Linear(1, 1)
            shutil.rmtree(workers, ignore_errors=True)
            config = smd.SaveConfig(save_steps=[0, 1, 5])
            hook = smd.Hook(out_dir=workers, save_config=config, save_all=True, include_workers=workers)
            hook.register_module(model)
            for _ in range(10):
                model(torch.full((1, 1), float(rank))).sum().backward()
                dist.all_reduce(model.weight.grad)
            assert hook._get_worker_name() == f"worker_{rank}"
            if workers == "one":
                hook._cleanup()

    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    """
    done = python(write("ranks.py", source), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (done.returncode, done.stderr) == (0, "")
    one, both = create_trial("one"), create_trial("all")
    assert (one.workers(), one.steps(), one.loaded_all_steps) == (["worker_0"], [0, 1, 5], True)
    assert (both.workers(), both.steps(), both.loaded_all_steps) == (["worker_0", "worker_1"], [0, 1, 5], True)
    assert [both.tensor("Linear_input_0").value(5, worker=name).item() for name in both.workers()] == [0, 1]
