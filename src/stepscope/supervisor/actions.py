"""What the monitor does about findings: stop the job, and tell people. A user's request to stop ends here too."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from dataclasses import asdict, replace

import psutil

from stepscope.format import control
from stepscope.format.errors import StepscopeError
from stepscope.format.layout import Manifest, RunFolder
from stepscope.format.notifying import Mail, Program, Webhook
from stepscope.format.processes import read_processes
from stepscope.format.settings import Settings
from stepscope.format.stop_request import request_stop, stopping_cause
from stepscope.probe.faults import Faults, contained, say
from stepscope.rules.finding import Finding
from stepscope.rules.registry import configured_rules, known_rules
from stepscope.rules.triggers import Trigger, plain_name
from stepscope.rules.trust import with_local_files
from stepscope.supervisor.ending import Ending
from stepscope.supervisor.notifier import Notifier


def check_actions(settings: Settings) -> None:
    """Refuse now what would otherwise go unnoticed until the night that it is needed."""
    known = known_rules(settings)[0]
    switched_off = known.keys() - {rule.name for rule in configured_rules(settings)}
    for names in (settings.stop_on, *(target.on for target in settings.targets())):
        trigger = Trigger.on(names)
        trigger.check(known)
        if waiting := trigger.names & switched_off:
            name = min(waiting)
            way_out = f"Add [rules.{name}] to the settings" if known[name].opt_in else "Take it out of `ignore`"
            raise StepscopeError(f"an action waits for the rule {name}, which is switched off. {way_out}.")
    for target in settings.targets():
        if isinstance(target, Webhook):
            target.url()
        elif isinstance(target, Mail):
            target.password()
        elif isinstance(target, Program) and not shutil.which(target.arguments[0]):
            raise StepscopeError(f"the command {target.arguments[0]} of 'notify' was not found, or is not executable.")


def check_changed_rules(settings: Settings, folder: RunFolder) -> None:
    """Of a live run, whose rule files may not be ours to execute. Their rules are then taken on trust."""
    local, withheld = with_local_files(settings, folder)
    known = known_rules(local)[0]
    if withheld:
        ignore = [name for name in settings.ignore if plain_name(name) in known]
        local = replace(local, ignore=ignore, rules={n: t for n, t in settings.rules.items() if n in known})
    switched_off = known.keys() - {rule.name for rule in configured_rules(local)}
    if waiting := switched_off & set(settings.stop_on):
        raise StepscopeError(f"the job is to stop on {min(waiting)}, so that rule cannot be switched off.")


class Actions:
    def __init__(self, folder: RunFolder, manifest: Manifest, attempt: int, job_pid: int, faults: Faults) -> None:
        self.faults = faults
        self.stopped_by: Finding | None = None
        self._folder = folder
        self._attempt = attempt
        self._settings = manifest.settings
        self._stop_on = Trigger.on(manifest.settings.stop_on)
        self._ending: Ending | None = None
        self._job: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._job = psutil.Process(job_pid)
        self._notifiers = [
            Notifier(target, number, folder, manifest.name, attempt)
            for number, target in enumerate(manifest.settings.targets(), 1)
        ]

    def __bool__(self) -> bool:
        return bool(self._stop_on.names or self._notifiers)

    @contained("stopping")
    def stop_for(self, findings: list[Finding]) -> None:
        if (matched := self._stop_on.matches(findings)) and self._ending is None:
            self._stop(matched[0].rule, self._settings.stop_grace, matched[0])

    @contained("stopping")
    def stop_as_asked(self, request: control.Request) -> None:
        cause, grace = control.stop_asked_by(request, self._settings.stop_grace)
        if self._ending is None:
            self._stop(cause, grace, None)
        else:
            self._ending.hasten(grace)

    def _stop(self, cause: str, grace: float, finding: Finding | None) -> None:
        if self._job is None or stopping_cause(self._folder, self._attempt) is not None:
            return
        records = [record for record in read_processes(self._folder) if record.attempt >= self._attempt]
        if any(record.role == "launcher" and record.ended is not None for record in records):
            return
        self.stopped_by = finding
        with contextlib.suppress(OSError):  # A full disk is no reason to train on.
            request_stop(self._folder, self._attempt, cause, asdict(finding) if finding else None)
        say(f"{cause if finding else 'a request'} stops the job: SIGTERM now, and SIGKILL after {grace:g} s.")
        here = [record.pid for record in records if record.role == "worker" and record.is_alive_here()]
        self._ending = Ending(self._job, here, grace)
        self._ending.start()

    @contained("notifications")
    def notify(self, findings: list[Finding]) -> None:
        for notifier in self._notifiers:
            notifier.offer(findings, self.stopped_by)

    def await_ending(self) -> None:
        if self._ending is not None:
            # A script that has left its `watch` block has obeyed, and is now waiting for us.
            if self._job is not None and self._job.pid == os.getppid():
                self._ending.cancelled.set()
            self._ending.join()

    def await_deliveries(self) -> None:
        since = time.monotonic()
        for notifier in self._notifiers:
            notifier.close(since)
