"""What a script logs to TensorBoard or wandb becomes our scalars too, and still gets there."""

import numpy as np
import pytest
import torch
from support import commands
from support.recording import record
from support.training import fit, mlp

import stepscope

NEEDS = ("tensorboard", "wandb", "accelerate")


def logged(run):
    scalars = run.scalars()
    return scalars[~scalars["name"].str.startswith("loss@")][["step", "name", "value"]].values.tolist()


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def train():
        model = mlp()
        with SummaryWriter("board") as writer:
            fit(model, 3)
            writer.add_scalar("accuracy", torch.tensor(0.5), 1000)
            fit(model, 2)
            writer.add_scalar(tag="accuracy", scalar_value=np.float32(0.75), global_step=2000)
            writer.add_scalars("f1", {"cat": 1, "dog": 0.25})
            with pytest.raises(NotImplementedError):
                writer.add_scalar("no number", object())

    watched = record(train)
    assert logged(watched.run) == [[2, "accuracy", 0.5], [4, "accuracy", 0.75], [4, "f1/cat", 1], [4, "f1/dog", 0.25]]
    assert [event.value for event in EventAccumulator("board").Reload().Scalars("accuracy")] == [0.5, 0.75]


def test_wandb_and_a_library_that_imports_torch_for_the_script():
    script = commands.write(
        "train.py",
        """
        import wandb
        from accelerate import Accelerator
        import torch

        run = wandb.init()
        model = torch.nn.Linear(2, 1)
        for step in range(2):
            model.zero_grad()
            model(torch.ones(2)).backward()
            wandb.log({"val": {"f1": step / 2}, "text": "fine", "many": torch.ones(3), "chart": wandb.Histogram([1])})
        Accelerator(cpu=True).log({"late": 7})
        print(run.summary["val"]["f1"])
        run.finish()
        """,
    )
    done = commands.stepscope("run", "--out", "run", script)
    assert (done.returncode, done.stdout, commands.warnings_in(done.stderr)) == (0, "0.5\n", [])
    assert logged(stepscope.open("run")) == [[0, "val/f1", 0], [1, "val/f1", 0.5], [1, "late", 7]]
