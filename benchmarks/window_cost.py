"""What a profiling window costs while it is open, and what it leaves behind.

Whatever a profiler left on would stay for the life of its process. So of two forked twins only one is profiled, and
then they take turns.
"""

import multiprocessing
import time

from alternation import alternate, cpu_seconds
from step_cost import switchable
from workloads import Training

from stepscope.format.profiling import parse_plans
from stepscope.probe.profiling.windows import Order

_WINDOW_STEPS = 5


def _twin(workload, kind, pipe):
    training = Training(workload)
    steps = max(int(0.05 / min(cpu_seconds(training.step) for _ in range(5))), 2)

    def turn(count=steps):
        started = time.process_time()  # With the other threads, since a sampler might have been left running.
        for _ in range(count):
            training.step()
        return (time.process_time() - started) / count

    with switchable(stats_every=10**9) as (session, watching), watching():
        turn(20)
        tracker = session._torch.tracker
        while pipe.recv() == "turn":
            pipe.send(turn())
        for plan in parse_plans([f"{kind}@0:{_WINDOW_STEPS}"] if kind else []):
            tracker.profiling.windows.add(Order(plan, "request"))
        tracker._routine.end()
        pipe.send(turn(_WINDOW_STEPS + 1))
        turn(2)
        assert tracker.profiling.windows.wake_at > tracker.context.publisher.steps
        while pipe.recv() == "turn":
            pipe.send(turn())


def measure(workload, kind, rounds, turns):
    """For each pair of twins, the profiled one's time over the other's: in the window, and after it against before."""
    found, fork = [], multiprocessing.get_context("fork")
    for _ in range(rounds):
        pipes, twins = {}, []
        for side in ("plain", "profiled"):
            pipes[side], theirs = fork.Pipe()
            twins.append(fork.Process(target=_twin, args=(workload, kind if side == "profiled" else None, theirs)))
            twins[-1].start()

        def ratio(word, count, pipes=pipes):
            sides = {side: lambda pipe=pipe: pipe.send(word) or pipe.recv() for side, pipe in pipes.items()}
            (means,) = alternate(sides, 1, count)
            return means["profiled"] / means["plain"]

        before, during, after = ratio("turn", turns), ratio("window", 1), ratio("turn", turns)
        found.append({"during": during, "after": after / before})
        for pipe, twin in zip(pipes.values(), twins, strict=True):
            pipe.send("end")
            twin.join()
    return found
