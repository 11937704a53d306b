"""The rules on an idle GPU, on a real one. It must have no other work."""

import pytest
import torch
from support import commands

import stepscope

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available() or bool(torch.version.hip), reason="needs an NVIDIA GPU"),
]

RULES = ("cpu_bottleneck", "io_bottleneck", "low_gpu_utilization", "batch_size", "thread_oversubscription")
SCRIPT = """
    import sys, time, torch

    def compute(seconds):
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass

    width, between = int(sys.argv[1]), {"nothing": abs, "sleep": time.sleep, "compute": compute}[sys.argv[2]]
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))).cuda()
    optimizer, batch = torch.optim.Adam(model.parameters(), 1e-4), torch.randn(width, width, device="cuda")
    until, took = time.time() + 20, 0.0
    while time.time() < until:
        between(3 * min(took, 0.3))
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        loss.item()
        took = time.perf_counter() - began
"""


@pytest.mark.parametrize(
    ("width", "between", "warnings"),
    [
        (4096, "nothing", []),
        (4096, "sleep", ["low_gpu_utilization"]),
        (4096, "compute", ["cpu_bottleneck"]),
        (16, "nothing", []),
    ],
)
def test_what_a_real_gpu_waits_for_is_named(width, between, warnings):
    commands.stepscope("run", "--out", "run", commands.write("train.py", SCRIPT), width, between)
    run = stepscope.open("run")
    if not any(percent >= 0 for row in run.system()["gpu_percent"].dropna() for percent in row):
        pytest.skip("needs a GPU that tells how busy it is, which a MIG instance does not")
    found = [finding for finding in run.findings if finding.rule in RULES]
    assert [finding.rule for finding in found if finding.severity != "info"] == warnings
    assert bool(found) == (width == 16 or between != "nothing")
