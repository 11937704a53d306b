"""`stepscope profile`, `set` and `stacks`, and hangs, on jobs that really run."""

import json
from pathlib import Path

from support.commands import stepscope, wait_until, write
from support.jobs import Job

from stepscope.format.exit_codes import STOPPED
from stepscope.store.reader import Store

STARVED = """
import ctypes, os, time
import torch

def decode(index):
    time.sleep(0.01)
    return torch.randn(4)

class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return decode(index)

def deadlock():
    os.remove("hang")
    ctypes.PyDLL(None).system(b"until [ -e free ]; do sleep 0.1; done")

model = torch.nn.Linear(4, 1)
for batch in torch.utils.data.DataLoader(Photos(), 8):
    model.zero_grad()
    model(batch).square().mean().backward()
    model.weight.data -= 0.01 * model.weight.grad
    if os.path.exists("hang"):
        deadlock()
    if os.path.exists("free"):
        break
"""

MISMATCHED = """
import os, time
import torch, torch.distributed as dist

rank = int(not os.fork())
torch.manual_seed(rank)
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
message = (dist.irecv(torch.zeros(2), 1) if rank == 0 else None)
for step in range(100):
    pending = dist.all_reduce(torch.zeros(3), async_op=True)
    loss = model(torch.randn(8, 4)).square().mean()
    time.sleep(0.1 * rank)
    model.zero_grad()
    loss.backward()
    model.module.weight.data -= 0.01 * model.module.weight.grad
    pending.wait()
    if step == 4:
        dist.send(torch.ones(5), 1, tag=1) if rank == 0 else dist.recv(torch.ones(5), 0, tag=1)
    if step == 9 and rank == 1:
        dist.recv(torch.zeros(1), 0, tag=7)
"""


def findings():
    return json.loads(Path("run/findings.json").read_text())["findings"]


def line_of(source, text):
    return f"train.py:{next(n for n, line in enumerate(source.splitlines(), 1) if text in line)}"


def test_a_running_job_is_diagnosed_profiled_steered_and_looked_into():
    with Job("--profile", "python@start", write("train.py", STARVED)) as job:
        wait_until(lambda: "warning dataloader" in job.stderr)
        store = Store("run")
        opened = store.frame("events").query("kind == 'window'")["data"].map(json.loads)
        wait_until(lambda: '"reason": "dataloader"' in "".join(store.frame("events")["data"]))
        assert opened.iloc[0]["reason"] == "settings" and list(Path("run/profiles").glob("*.pstats"))

        profiled = stepscope("profile", "run", "--steps", "2", "--kind", "operators,python")
        assert profiled.returncode == 0 and "aten::addmm" in profiled.stdout and "decode" in profiled.stdout

        changed = stepscope("set", "run", "system-interval=0.1", "rules.dataloader.threshold=100", "profiling=on")
        assert changed.stdout.splitlines()[0] == "system_interval = 0.1"
        wait_until(lambda: store.frame("system")["time"].diff().tail(10).median() < 0.3)

        Path("hang").touch()
        wait_until(lambda: not Path("hang").exists())
        stacks = stepscope("stacks", "run").stdout
        assert "main · holds the GIL" in stacks and f"deadlock ({line_of(STARVED, 'PyDLL')})" in stacks
        Path("free").touch()
        assert job.wait() == 0
    assert "dataloader" not in [finding["rule"] for finding in findings()]
    assert json.loads(stepscope("check", "run", "--json").stdout)["rules"]["dataloader"] == "clear"
    assert not list(Path("run/live").glob("*.stacks")) and not list(Path("run/control").glob("*.answer.json"))


def test_a_mismatched_collective_is_reported_with_the_guilty_rank_and_line():
    options = ("--stall-timeout", "10", "--stop-on", "stalled_training", "--profile", "collectives,operators@3:3")
    with Job(*options, write("train.py", MISMATCHED), env={"GLOO_SOCKET_IFNAME": "lo"}) as job:
        assert job.wait() == STOPPED
    finding = findings()[0]
    assert (finding["rule"], finding["severity"]) == ("stalled_training", "error")
    assert (finding["evidence"]["worker"], finding["where"]) == ("rank1", line_of(MISMATCHED, "tag=7"))
    assert f"rank0 waits in the all_reduce of the gradients at {line_of(MISMATCHED, 'backward')}" in finding["message"]

    store = Store("run")
    steps = store.frame("steps").query("step in (1, 2, 7, 8)").groupby("worker")
    assert steps["other_ms"].min()["rank1"] >= 100 and steps["communication_ms"].median()["rank0"] > 50
    calls = store.frame("spans").query("kind == 'collective' and worker == 'rank0'")
    assert set(zip(calls["name"], calls["bytes"], strict=True)) == {
        ("all_reduce", 12),
        ("all_reduce", 20),
        ("send", 20),
    }
