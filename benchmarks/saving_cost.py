"""What saving whole tensors takes from the training thread, beside a plain copy of the same tensors."""

import time

from alternation import alternate
from step_cost import switchable
from torch import nn
from workloads import Training

_STEPS = 3


def measure(workload, rounds):
    """Wall time, since the thread that writes may hold up the training."""
    training, copies = Training(workload), []
    model = training.model
    layers = [m for m in list(model.modules())[1:] if not isinstance(m, (nn.Sequential, nn.Flatten))]

    def timed(step):
        started = time.perf_counter()
        for _ in range(_STEPS):
            step()
        return (time.perf_counter() - started) / _STEPS

    def copying_step():
        copies.clear()
        training.step()
        copies.extend(tensor.detach().clone() for p in model.parameters() for tensor in (p, p.grad))

    def copying():

        hooks = [m.register_forward_hook(lambda _, inputs, out: copies.append(out.detach().clone())) for m in layers]
        seconds = timed(copying_step)
        for hook in hooks:
            hook.remove()
        return seconds

    save = ["weights", "biases", "gradients", "activations"]
    with switchable(save=save, save_every=1, stats_every=10**9, disk_budget_gb=0.3) as (session, watching):

        def saving():
            with watching():
                seconds = timed(training.step)
            session.recorder.vault.flush()
            return seconds

        session.faults.warn = lambda *warning: None  # That the budget thins the files is expected.
        sides = {"plain": lambda: timed(training.step), "copy": copying, "saving": saving}
        alternate(sides, 1, 2)
        return alternate(sides, rounds, 6)
