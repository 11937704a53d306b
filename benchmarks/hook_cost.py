"""One smdebug program under the original and under ours. Run as a script it is one side, and serves requests."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time


@contextlib.contextmanager
def side(python, name):
    """A function that has a process of that side do one job, and returns the seconds that it took."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([python, __file__, name, folder], **pipes) as process,
    ):

        def ask(*job):
            print(json.dumps(job), file=process.stdin, flush=True)
            return float(next(line for line in process.stdout if line.startswith("seconds ")).split()[1])

        yield ask


def write(folder, workload, steps, everything):
    """From making the hook until it has closed."""
    import smdebug.pytorch as smd
    import torch
    from workloads import Training

    if workload == "tiny":
        model, inputs = torch.nn.Linear(4, 1), torch.ones(2, 4)

        def step():
            model(inputs).sum().backward()
    else:
        training = Training(workload)
        model, step = training.model, training.step
    started = time.perf_counter()
    hook = smd.Hook(folder, save_all=everything, save_config=smd.SaveConfig(save_interval=1))
    hook.register_module(model)
    for number in range(steps):
        step()
        hook.record_tensor_value("loss", torch.tensor(float(number)))
    hook.close()
    return time.perf_counter() - started


def read(folder, steps, everything):
    """From opening the trial until each value has been read."""
    from smdebug.trials import create_trial

    started = time.perf_counter()
    trial = create_trial(folder)
    for name in trial.tensor_names() if everything else ["loss_output_0"]:
        assert len(trial.tensor(name).values()) == steps
    seconds = time.perf_counter() - started
    assert trial.tensor("loss_output_0").value(steps - 1) == steps - 1
    return seconds


def _serve(name, root):
    # The original would sleep for a second at the end of a run, which is not its work.
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true", SMDEBUG_LOG_LEVEL="error", SMDEBUG_TRAINING_END_DELAY_REFRESH="0"
    )
    if name == "ours":
        import stepscope

        stepscope.compat.install()
    import torch

    torch.set_num_threads(1)
    for line in sys.stdin:
        job, *arguments = json.loads(line)
        if job == "write":
            shutil.rmtree(f"{root}/run", ignore_errors=True)
        print(f"\nseconds {globals()[job](f'{root}/run', *arguments)}", flush=True)
    os._exit(0)  # At exit each of the original's hooks would write to the folder again.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
