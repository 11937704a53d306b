"""The monitor's reading side: follow the run, announce findings as they fire, and conclude."""

from __future__ import annotations

import contextlib
import sys
import time

from stepscope.format.errors import StepscopeError, reason
from stepscope.format.exit_codes import STOPPED
from stepscope.format.files import replace_file
from stepscope.format.layout import Manifest, RunFolder
from stepscope.probe.faults import Faults, contained, say
from stepscope.rules.causes import identity
from stepscope.rules.engine import Diagnosis, Engine, explain
from stepscope.rules.finding import Finding
from stepscope.store.reader import Store
from stepscope.store.seal import seal
from stepscope.supervisor.actions import Actions, check_actions
from stepscope.views import gate, terminal
from stepscope.views.overview import Overview
from stepscope.views.report import write_report
from stepscope.views.summary import announcement, summary

SEAL_SECONDS = 10.0


class Live:
    def __init__(self, folder: RunFolder, manifest: Manifest, attempt: int, job_pid: int, faults: Faults) -> None:
        self.faults = faults
        self._folder = folder
        self._store = Store(folder.path, manifest)
        self._follower = self._store.follow()
        self._engine = Engine.for_recorded(manifest.settings)
        self.actions = Actions(folder, manifest, attempt, job_pid, faults)
        # An earlier attempt's findings must set off no action, nor hide their own recurrence.
        self._resumed = None
        if self.actions and attempt:
            self._resumed = self._store.follow(attempt), Engine.for_recorded(manifest.settings)
        if self.actions:
            try:
                check_actions(manifest.settings)  # `watch` cannot do this before it starts.
            except StepscopeError as error:
                faults.warn("actions", str(error))
        self._announced: set[object] = set()
        self._sealed = time.monotonic()

    def job_is_running(self) -> bool:
        return self._store.status().state == "running"

    def poll(self) -> None:
        self._announce()
        if time.monotonic() - self._sealed > SEAL_SECONDS:
            self._sealed = time.monotonic()
            self._seal()

    def _catch_up(self) -> bool:
        fresh = False
        for new in self._follower.new_rows():
            self._engine.observe(new)
            fresh = fresh or bool(self.actions) or any(map(new.has, ("steps", "events", "scalars")))
        if self._resumed is not None:
            follower, engine = self._resumed
            for new in follower.new_rows():
                engine.observe(new)
                fresh = True
        return fresh

    def _diagnose(self) -> Diagnosis:
        diagnosis = self._engine.diagnosis()
        for name, error in self._engine.failures.items():
            self.faults.warn(f"rule {name}", f"the rule {name} failed ({explain(error)}). The others go on.", error)
        return diagnosis

    def _of_this_attempt(self, diagnosis: Diagnosis) -> list[Finding]:
        return (diagnosis if self._resumed is None else self._resumed[1].diagnosis()).findings

    @contained("live findings")
    def _announce(self) -> None:
        if not self._catch_up():
            return
        diagnosis = self._diagnose()
        for finding in diagnosis.findings:
            if finding.severity != "info" and identity(finding) not in self._announced:
                self._announced.update(map(identity, (finding, *finding.symptoms)))
                with contextlib.suppress(OSError):
                    terminal.interject(announcement(finding, terminal.width(sys.stderr)), sys.stderr)
                    replace_file(self._folder.findings, diagnosis.to_json())
        findings = self._of_this_attempt(diagnosis)
        self.actions.stop_for(findings)
        self.actions.notify(findings)

    @contained("sealing")
    def _seal(self) -> None:
        with contextlib.suppress(OSError):  # Journals are a complete run, so a full disk loses nothing here.
            seal(self._folder)

    def conclude(self) -> int:
        """Returns the exit code that the findings call for."""
        with contextlib.suppress(OSError):
            self._folder.prepare(self._store.manifest)
        self._catch_up()
        diagnosis = self._diagnose()
        self.actions.notify(self._of_this_attempt(diagnosis))
        self._seal()
        overview = Overview(self._store, diagnosis)
        overview.disabled.update(self.faults.disabled)  # The monitor's record was closed before these last steps.
        try:
            replace_file(self._folder.findings, diagnosis.to_json())
            write_report(overview, self._folder.report)
            trouble = None
        except Exception as error:
            trouble = reason(error)
        with contextlib.suppress(OSError):  # The terminal may be gone.
            terminal.conclude(summary(overview, terminal.width(sys.stderr), report_trouble=trouble), sys.stderr)
        self.actions.await_deliveries()
        if self.actions.stopped_by is not None:
            return STOPPED
        severity = self._store.manifest.settings.fail_on
        if severity and (refusal := gate.refusal(overview, severity)):
            say(refusal.message)
            return refusal.exit_code
        return 0
