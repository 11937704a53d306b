"""Estimators and scripts for tests of real jobs."""

import io
import os
import tarfile

import psutil

from stepscope.compat.sagemaker.pytorch import PyTorch
from stepscope.compat.sagemaker.s3 import parse_s3_url
from stepscope.format.home import local_path
from stepscope.format.job_state import JOB_VARIABLE
from support.commands import wait_until, write

VERSIONS = {"framework_version": "1.6.0", "py_version": "py3", "instance_type": "ml.p3.2xlarge", "role": "Role"}

# Trains until the file `--gate` exists.
GATED_TRAINING = """
import argparse, os, time, torch

parser = argparse.ArgumentParser()
parser.add_argument("--gate")
gate = parser.parse_args().gate
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
inputs = torch.randn(256, 4)
loader = torch.utils.data.DataLoader(list(zip(inputs, inputs.sum(1, keepdim=True))), 16, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while not os.path.exists(gate):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        time.sleep(0.01)
"""


def estimator(source, kind=PyTorch, name="train.py", **options):
    return kind(entry_point=write(name, source), **{**VERSIONS, **options})


def archive_members(uri):
    """Each file's name and content."""
    assert parse_s3_url(uri)[1].endswith(".tar.gz")
    with tarfile.open(fileobj=io.BytesIO(local_path(uri).read_bytes())) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def wait_for_stage(job, stage="Training"):
    return wait_until(lambda: (description := job.describe())["SecondaryStatus"] == stage and description)


def processes_of(run):
    """All that name the run in their command, or that its script started."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ", "status"]):
        about = process.info
        named = any(word in (str(run), os.path.basename(run)) for word in about["cmdline"] or ())
        if about["status"] != psutil.STATUS_ZOMBIE and (
            named or (about["environ"] or {}).get(JOB_VARIABLE) == str(run)
        ):
            found.append(process)
    return found
