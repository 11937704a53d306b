"""On an accelerator the probe asks for values and moves on. The tests marked `gpu` need a real one."""

import collections
import contextlib
import time

import pytest
import torch
import torch.nn.functional as F
from support import commands
from support.accelerator import simulate_accelerator
from support.recording import record
from support.tensors import assert_agrees
from support.training import batches, fingerprint, mlp, seed
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stepscope
from stepscope.probe.torch import tensors

GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
needs_gpu = pytest.mark.skipif(GPU is None, reason="needs a GPU")
needs_cuda = pytest.mark.skipif(GPU != "cuda", reason="needs CUDA or ROCm")

WAITING_OPERATORS = ("_local_scalar_dense", "item", "equal", "is_nonzero", "nonzero", "masked_select", "_unique2")


@pytest.fixture(params=["simulated", pytest.param("real", marks=[needs_gpu, pytest.mark.gpu])])
def device(request, monkeypatch):
    if request.param == "real":
        return GPU
    simulate_accelerator(monkeypatch)
    return "cpu"


def train(device="cpu", steps=12, width=1, each_step=contextlib.nullcontext, spoil_at=None, scale=False):
    """A loop that never waits for its device."""
    seed()
    model = mlp(*(nn.Linear(64, 64) for _ in range(width))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(device, enabled=scale)
    losses = []
    for number, (inputs, labels) in enumerate([(x.to(device), y.to(device)) for x, y in batches(steps)]):
        with each_step():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs * torch.inf if number == spoil_at else inputs), labels)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            stepscope.log(twice=2 * loss)
        losses.append(loss.detach())
    with torch.no_grad():
        losses.append(F.cross_entropy(model(inputs), labels))
    return [loss.item() for loss in losses], fingerprint(model.cpu())


@pytest.mark.parametrize("scale", [False, True])
def test_the_rows_are_right_and_the_results_unchanged(device, scale):
    watched = record(lambda: train(device, scale=scale), save=["."], save_every=5, stats_every=5)
    assert watched.result == train(device, scale=scale)
    assert watched.run.steps()["loss"].tolist() == watched.result[0]
    assert watched.run.scalars("twice")["value"].tolist() == [2 * loss for loss in watched.result[0][:-1]]
    assert watched.steps()["grad_norm"].notna().all() and watched.alarms == []
    stats = watched.run.stats().query("kind != 'update' and step == 5")
    assert len(stats) > 20
    for row in stats.itertuples():
        assert_agrees(row, watched.run.tensor(row.name, 5, kind=row.kind))


def test_a_nan_is_caught_before_the_update(device):
    (finding,) = record(lambda: train(device, spoil_at=7), stats_every=100).run.findings
    assert (finding.rule, finding.step, finding.evidence["phase"]) == ("non_finite", 7, "input")


class CountingWaits(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls["operators"] += 1
        self.calls["read"] += func.overloadpacket.__name__ in WAITING_OPERATORS
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("width", [1, 20])
def test_a_step_waits_once_for_its_forward_pass_and_reads_no_tensor(width, monkeypatch):
    device, steps = simulate_accelerator(monkeypatch), []
    # The probe's operators are hidden from modes, and here they must not be.
    monkeypatch.setattr(tensors, "_GUARDS", tensors._GUARDS[::2])
    for name in ("cpu", "tolist"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, f=original: (device.calls.update(["read"]), f(t))[1])

    @contextlib.contextmanager
    def counted():
        device.calls.clear()
        device.queue_work(0.03)
        with CountingWaits(device.calls):
            yield
        steps.append(collections.Counter(device.calls))

    record(lambda: train(steps=13, width=width, each_step=counted), stats_every=4)
    # The first step also looks whether the weights change before any optimizer has stepped.
    assert [step["read"] for step in steps[1:]] == [0] * 12
    assert max(step["wait"] for step in steps) <= 1
    assert {step["copy"] for step in steps[1:]} == {3}  # The loss, the rest of the step, and the logged value.
    assert steps[8]["operators"] > steps[9]["operators"] + 30 * width
    assert sum(step["new event"] for step in steps[9:]) < sum(step["new event"] for step in steps[:5]) / 2


def test_work_is_charged_to_the_phase_that_queued_it(monkeypatch):
    device = simulate_accelerator(monkeypatch)

    def training():
        model = nn.Linear(20, 10)
        model.register_forward_hook(lambda *_: device.queue_work(0.02))
        model.weight.register_hook(lambda _: device.queue_work(0.06))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs, labels in batches(6):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            time.sleep(max(device.busy_until - time.perf_counter(), 0))  # As `loss.item()` would.

    steps = record(training, stats_every=4).steps()[2:]
    assert (steps["forward_ms"] >= 15).all() and (steps["backward_ms"] >= 55).all()
    assert steps["memory_bytes"].max() == 12345


@pytest.mark.gpu
@needs_cuda
def test_nothing_synchronises_with_a_real_device():
    @contextlib.contextmanager
    def strictly():
        count.append(1)
        torch.cuda.set_sync_debug_mode("error" if len(count) > 1 else "default")
        yield
        torch.cuda.set_sync_debug_mode("default")

    count = []
    assert len(record(lambda: train("cuda", each_step=strictly), stats_every=3).steps()) == 12


@pytest.mark.gpu
@needs_cuda
def test_a_cuda_graph_is_captured_as_without_us():
    def training():
        seed()
        model, (inputs, labels) = mlp().cuda(), (tensor.cuda() for tensor in next(batches(1)))
        optimizer, graph = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.CUDAGraph()
        for context in (torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph)):
            torch.cuda.synchronize()
            optimizer.zero_grad()
            with context:
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        graph.replay()
        return fingerprint(model.cpu())

    assert record(training).result == training()


@pytest.mark.gpu
@needs_cuda
def test_a_training_on_the_cpu_leaves_cuda_alone():
    script = "import torch; torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward(); print(torch.cuda.is_initialized())"
    assert commands.stepscope("run", commands.write("train.py", script)).stdout == "False\n"
