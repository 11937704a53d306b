"""What other tools add to a step in which they record. Run as a script, it prints one measurement as JSON."""

import json
import os
import sys
import tempfile

import torch
from alternation import alternate, cpu_seconds, with_background
from workloads import Training


def _leaves(model):
    return [(name, module) for name, module in model.named_modules() if not list(module.children())]


def smdebug(training, folder):
    import smdebug.pytorch as smd

    reductions = smd.ReductionConfig(reductions=["min", "max", "mean"], norms=["l2"])
    config = smd.SaveConfig(save_interval=1)
    # With save_all it would take each layer's inputs too, and crash on the token ids.
    chosen = {"include_collections": ["weights", "biases", "gradients", "default"], "include_regex": ["_output_0$"]}
    hook = smd.Hook(folder, save_config=config, reduction_config=reductions, **chosen)
    hook.register_module(training.model)
    return training.step


def wandb(training, folder, activations=True):
    import wandb

    run = wandb.init(mode="offline", dir=folder, settings=wandb.Settings(console="off", silent=True))
    run.watch(training.model, log="all", log_freq=1)
    # It skips activations, so they are handed to the function that it uses for the other tensors.
    for name, module in _leaves(training.model) if activations else ():
        module.register_forward_hook(lambda _, inputs, out, name=name: run._torch.log_tensor_stats(out.data, name))
    return lambda: (training.step(), run.log({}))


def wandb_as_shipped(training, folder):
    return wandb(training, folder, activations=False)


def tensorboard(training, folder):
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(folder)
    for name, module in _leaves(training.model):
        module.register_forward_hook(lambda _, inputs, output, name=name: writer.add_histogram(name, output))

    def step():
        training.step()
        for name, parameter in training.model.named_parameters():
            writer.add_histogram(name, parameter)
            writer.add_histogram(f"{name}.grad", parameter.grad)
        writer.flush()

    return step


def measure(peer, workload, rounds):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        plain, watched = Training(workload).step, globals()[peer](Training(workload), folder)
        sides = {"plain": lambda: cpu_seconds(plain), "watched": lambda: cpu_seconds(watched)}
        alternate(sides, 1, 1)
        return [with_background(sides, 2, 2) for _ in range(rounds)]


if __name__ == "__main__":
    os.environ.update(WANDB_ERROR_REPORTING="false", AWS_EC2_METADATA_DISABLED="true")
    torch.set_num_threads(1)
    print("\n" + json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))), flush=True)
