import os
import signal

import pytest
import torch
import torch.nn.functional as F
from support import commands
from support.recording import record
from support.training import data, fingerprint, mlp
from torch.utils.data import DataLoader, TensorDataset

NEEDS = ("lightning", "tensorboard")

pytestmark = pytest.mark.filterwarnings("ignore")


def with_lightning(manual=False, **options):
    import lightning

    seen = {"train": [], "eval": []}

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = mlp(torch.nn.Dropout(0.1)), not manual

        def loss(self, batch, mode):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            seen[mode].append(loss.item())
            self.log(f"{mode}_loss", loss)
            return loss

        def training_step(self, batch):
            loss = self.loss(batch, "train")
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch):
            self.loss(batch, "eval")

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    feed, task = DataLoader(TensorDataset(*data(64)), 16), Task()
    settings = {"max_epochs": 2, "accelerator": "cpu", "log_every_n_steps": 1, "enable_progress_bar": False}
    lightning.Trainer(**settings | options).fit(task, feed, feed)
    return seen, fingerprint(task)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
        {"precision": "bf16-mixed", "num_sanity_val_steps": 0, "logger": False},
        {"manual": True},
    ],
    ids=lambda options: ", ".join(options) or "plain",
)
def test_trainer(options):
    watched = record(lambda: with_lightning(**options))
    assert watched.result == with_lightning(**options)
    seen, batches = watched.result[0], options.get("accumulate_grad_batches", 1)
    assert watched.steps()["loss"].tolist() == pytest.approx(
        torch.tensor(seen["train"]).view(-1, batches).mean(1).tolist()
    )
    assert watched.steps("eval")["loss"].tolist() == seen["eval"]
    assert watched.steps()["grad_norm"].min() > 0.11
    assert set(watched.run.steps()["mode"]) == {"train", "eval"} and set(watched.run.steps()["model"]) == {"Task"}
    assert watched.run.findings == []
    assert "net.0.weight" in watched.stats("update", 1).index and "net.0" in watched.stats("activation", 1).index
    assert watched.run.scalars("train_loss")["step"].tolist() == list(range(8 // batches))
    assert watched.run.scalars("eval_loss")["value"].iloc[-1] == pytest.approx(sum(seen["eval"][-4:]) / 4, rel=1e-2)


def test_lightning_still_gets_the_signal_to_requeue():
    script = commands.write(
        "train.py",
        f"""
        import os, time
        import lightning, torch
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                os.kill(os.getppid(), {int(signal.SIGUSR1)})
                while not os.path.exists("requeued"):
                    time.sleep(0.01)
                return self.net(torch.ones(1)).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        lightning.Trainer(max_steps=1, accelerator="cpu", plugins=[SLURMEnvironment()]).fit(Task(), [torch.ones(1)])
        """,
    )
    os.chmod(commands.write("bin/scontrol", '#!/bin/sh\necho "$@" > requeued\n'), 0o755)
    environment = {"SLURM_JOB_ID": "7", "PATH": f"{os.getcwd()}/bin:{os.environ['PATH']}"}
    done = commands.stepscope("run", script, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr
    with open("requeued") as told:
        assert told.read() == "requeue 7\n"
