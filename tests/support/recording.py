"""Recording inside the test's own process, which spares each test the import of torch."""

import contextlib
import tempfile
from typing import NamedTuple

import stepscope
from stepscope.format.layout import Manifest, create_run
from stepscope.format.settings import Settings
from stepscope.probe.session import Session
from stepscope.rules.engine import diagnose
from stepscope.store.reader import Store
from stepscope.views.overview import Overview


@contextlib.contextmanager
def attached(**settings):
    manifest = Manifest.new("test.py", ["python", "test.py"], Settings.from_user(settings))
    session = Session(create_run(tempfile.mkdtemp(dir="."), manifest), manifest, 0)
    session.begin()
    try:
        yield session
    finally:
        session.end()


class Recorded(NamedTuple):
    run: stepscope.Run
    result: object
    worker: object

    def steps(self, mode="train"):
        steps = self.run.steps()
        return steps[steps["mode"] == mode].reset_index(drop=True)

    def stats(self, kind, step=None):
        stats = self.run.stats(kind=kind)
        return (stats if step is None else stats[stats["step"] == step]).set_index("name")

    @property
    def outcomes(self):
        return diagnose(Store(self.run.path)).rules

    @property
    def unobserved(self):
        store = Store(self.run.path)
        return Overview(store, diagnose(store)).unobserved

    @property
    def alarms(self):
        return [finding.rule for finding in self.run.findings if finding.severity != "info"]


def record(training, *, faults_expected=False, **settings):
    with attached(**settings) as session:
        result = training()
    recorded = Recorded(stepscope.open(session.recorder.folder.path), result, session.recorder.record)
    if not faults_expected:
        logs = "".join(path.read_text() for path in session.recorder.folder.logs.glob("*"))
        assert not session.faults.disabled, logs
    return recorded
