"""What stepscope adds to a step. One training runs in turns with the probe's patches on and off."""

import contextlib
import tempfile
import time

from alternation import cpu_seconds, with_background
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
            # The time in between is part of no step.
            patches.tracker.context.timeline.forget_time()
            patches.tracker._routine._since = time.perf_counter()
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
        return cpu_seconds(lambda: [training.step() for _ in range(steps)]) / steps

    with switchable(**settings) as (session, watching):
        publisher = session._torch.tracker.context.publisher

        def watched_turn():
            with watching():
                return turn()

        with watching():
            # The steady state begins when the opening's second is spent, and one sample in each doubling fits.
            publisher.budget._opening = 0.0
            while publisher.steps < (10 if settings else max(260, 60 * steps)):
                training.step()
        turns = max(round(round_seconds / (turn() * steps)), 2)
        sides = {"plain": turn, "watched": watched_turn}
        return [with_background(sides, turns, turns * (steps + 1)) for _ in range(rounds)]
