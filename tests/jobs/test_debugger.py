"""A real job saves the tensors of a script that knows nothing of it, and changes nothing else."""

import json
import os

import pytest
from sagemaker.debugger import CollectionConfig, DebuggerHookConfig, TensorBoardOutputConfig
from smdebug import modes
from smdebug.core.access_layer.utils import has_training_ended
from smdebug.trials import create_trial
from support.commands import stepscope as command
from support.commands import write
from support.estimators import archive_members, estimator

import stepscope
from stepscope.format.home import local_path

# Its loss follows a softmax, which the probe can tell only if it still knows the loss function.
CAREFUL = """
import hashlib, json, os, torch
import torch.nn.functional as F
from torch._dynamo.utils import counters, guard_failures

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.head = torch.nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.block(x).mean(1)).softmax(1)

class Broken(torch.nn.Linear):
    def forward(self, x, y):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return F.cross_entropy(x, y)

def collate(rows):
    F.mse_loss(extractor(torch.ones(8)), torch.ones(8))
    return torch.utils.data.default_collate(rows)

def train(model, loss_of, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        (loss := loss_of(x, y)).backward()
        optimizer.step()
        losses.append(loss.item())

torch.manual_seed(0)
model, extractor, losses, graphs = Net(), torch.nn.Linear(8, 8), [], []
data = torch.utils.data.TensorDataset(torch.randn(96, 4, 8), torch.arange(96) % 3)
loader = torch.utils.data.DataLoader(data, 16, True, num_workers=1, collate_fn=collate)
train(model, lambda x, y: F.cross_entropy(model(x), y), loader)
with torch.no_grad():
    scores = model.eval()(data.tensors[0])

def backend(graph, inputs):
    graphs.append(len(graph.graph.nodes))
    return graph

broken, batches = Broken(8, 3), [(torch.randn(4, 8), torch.arange(4) % 3) for _ in range(4)]
train(broken, torch.compile(broken, backend=backend), batches)
whole = torch.nn.Linear(8, 3)
train(whole, torch.compile(lambda x, y: F.cross_entropy(whole(x), y), backend=backend, fullgraph=True), batches)
state = [scores, torch.get_rng_state(), *(p.detach() for each in (model, broken, whole) for p in each.parameters())]
result = {
    "losses": losses,
    "bits": hashlib.sha256(b"".join(each.numpy().tobytes() for each in state)).hexdigest(),
    "compiler": [graphs, sum(counters["graph_break"].values()), sum(map(len, guard_failures.values()))],
}
with open(os.environ["SM_MODEL_DIR"] + "/result", "w") as file:
    json.dump(result, file)
"""

HOSTS = """
import json, os, socket, torch
import torch.distributed as dist
import sagemaker.debugger

assert sagemaker.debugger.__name__.startswith("stepscope.")
hosts = json.loads(os.environ["SM_HOSTS"])
assert socket.gethostbyname(hosts[1]) == socket.getaddrinfo(host=hosts[0], port=1)[0][4][0] == "127.0.0.1"
with socket.create_server((hosts[1], 0)) as server, socket.socket() as client:
    client.connect((hosts[1], server.getsockname()[1]))
rank = hosts.index(os.environ["SM_CURRENT_HOST"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"tcp://{hosts[0]}:{os.environ['MASTER_PORT']}", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
for _ in range(3):
    torch.nn.L1Loss()(model(torch.full((1, 1), rank + 1.0)), torch.full((1, 1), -9.0)).backward()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def with_and_without(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("careful"))
        hook = DebuggerHookConfig(hook_parameters={"save_all": "true", "save_interval": "2"})
        board = TensorBoardOutputConfig(f"file://{tmp_path_factory.mktemp('board')}")
        jobs = [
            estimator(CAREFUL, debugger_hook_config=hook, tensorboard_output_config=board, rules=[]),
            estimator(CAREFUL, debugger_hook_config=False, rules=[]),
        ]
        for job in jobs:
            job.fit(wait=False)
        early = create_trial(jobs[0].latest_job_debugger_artifacts_path())
        for job in jobs:
            job.latest_training_job.wait(logs=False)
    return *jobs, early


def result_of(job):
    return json.loads(archive_members(job.model_data)["result"])


def test_saving_everything_changes_no_bit_no_graph_and_no_finding(with_and_without):
    hooked, plain, _ = with_and_without
    assert result_of(hooked) == result_of(plain)
    runs = [stepscope.open(job.latest_training_job.name) for job in (hooked, plain)]
    columns = ["mode", "step", "loss"]
    assert runs[0].steps()[columns].equals(runs[1].steps()[columns])
    found = [[(each.rule, each.where) for each in run.findings if each.severity == "error"] for run in runs]
    assert found[0] == found[1] and found[0][0][0] == "wrong_loss_input"
    assert not list(runs[0].path.glob("logs/warning-*"))


def test_a_trial_that_was_opened_at_the_launch_gets_every_saved_step(with_and_without):
    hooked, _, trial = with_and_without
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == (list(range(0, 14, 2)), [0])
    assert (trial.workers(), trial.loaded_all_steps, has_training_ended(trial.path)) == (["worker_0"], True, True)
    losses = {}
    for name in trial.tensor_names(collection="losses"):
        losses |= {step: value.item() for step, value in trial.tensor(name).values(modes.TRAIN).items()}
    assert [losses[step] for step in sorted(losses)] == result_of(hooked)["losses"][::2]
    assert trial.tensor("block.linear1_output_0").steps(modes.TRAIN) == [0, 2, 4]
    assert trial.tensor("gradient/OptimizedModule__orig_mod.weight").steps(modes.TRAIN) == [6, 8]
    assert trial.tensor("gradient/Linear_weight").steps(modes.TRAIN)[-1] == 12
    assert len(list(local_path(trial.path).glob("workers/*.json"))) == 1
    assert list(local_path(hooked.latest_job_tensorboard_artifacts_path()).glob("TRAIN/*.tfevents"))


def test_hosts_reach_each_other_by_name_and_save_as_two_workers():
    hook = DebuggerHookConfig(
        hook_parameters={"include_workers": "all"}, collection_configs=[CollectionConfig("gradients")]
    )
    job = estimator(HOSTS, instance_count=2, debugger_hook_config=hook, rules=[])
    job.fit(logs=False)
    trial = create_trial(job.latest_job_debugger_artifacts_path())
    assert (trial.workers(), trial.steps()) == (["worker_0", "worker_1"], [0])
    assert trial.tensor_names(collection="losses") == ["L1Loss_output_0"]
    gradient = trial.tensor("gradient/DistributedDataParallel_module.weight")
    assert [gradient.value(0, worker=worker).item() for worker in trial.workers()] == [1, 2]


def test_outside_a_job_the_real_sdk_stays_until_install_is_called():
    write("sagemaker/__init__.py", "")
    write("smdebug_rulesconfig.py", "")
    source = """
    import multiprocessing

    def names():
        import sagemaker, smdebug, smdebug_rulesconfig
        print(*(each.__name__ for each in (smdebug, sagemaker, smdebug_rulesconfig)), flush=True)

    if __name__ == "__main__":
        names()
        import stepscope
        stepscope.compat.install()
        names()
        multiprocessing.get_context("spawn").Process(target=names).start()
    """
    path = os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])
    done = command("run", write("program/names.py", source), env={"PYTHONPATH": path})
    ours = " ".join(f"stepscope.compat.{name}" for name in ("smdebug", "sagemaker", "smdebug_rulesconfig"))
    assert done.stdout.splitlines() == ["stepscope.compat.smdebug sagemaker smdebug_rulesconfig", ours, ours]
