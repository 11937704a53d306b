"""What stepscope adds to a step. One training runs in turns with the probe's patches on and off."""

import contextlib
import tempfile
import time

from alternation import alternate, cpu_seconds
from workloads import Training

from stepscope.format.layout import Manifest, create_run
from stepscope.format.settings import Settings
from stepscope.probe.session import Session


@contextlib.contextmanager
def switchable(**settings):
    """Gives a session, and a context inside which its patches are on."""
    with tempfile.TemporaryDirectory() as folder:
        manifest = Manifest.new("bench.py", ["python"], Settings.from_user(settings))
        session = Session(create_run(folder, manifest), manifest, 0)
        session.begin()
        patches = session._torch

        @contextlib.contextmanager
        def watching():
            patches.install()
            patches.tracker.context.timeline.forget_time()
            yield
            patches.remove()

        patches.remove()
        try:
            yield session, watching
        finally:
            session.end()
        assert not session.faults.disabled, session.faults.disabled


def added_time(workload, rounds, round_seconds, **settings):
    """Seconds per step in each round, plain and watched. The second includes the writer's thread."""
    training = Training(workload)
    steps = max(int(0.05 / min(cpu_seconds(training.step) for _ in range(5))), 2)

    def turn():
        training.step()  # Patching makes the interpreter forget what it has specialised.
        return cpu_seconds(lambda: [training.step() for _ in range(steps)], time.thread_time) / steps

    with switchable(**settings) as (session, watching):
        publisher = session._torch.tracker.context.publisher

        def watched_turn():
            with watching():
                return turn()

        with watching():
            while publisher.steps < (10 if settings else max(150, 60 * steps)):  # Past the dense opening.
                training.step()
        turns, measured = max(round(round_seconds / (turn() * steps)), 2), []
        for _ in range(rounds):
            first_step, before = publisher.steps, time.process_time() - time.thread_time()
            (means,) = alternate({"plain": turn, "watched": watched_turn}, 1, turns)
            background = time.process_time() - time.thread_time() - before
            means["background"] = background / (publisher.steps - first_step)
            means["watched"] += means["background"]
            measured.append(means)
        return measured
