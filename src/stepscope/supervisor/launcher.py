"""The process behind `stepscope run`. It starts the script, passes signals on, and records how it ended.

It does as little as it can, because the script ends with it. All that could crash is in the monitor.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from stepscope.format.attempts import begin_attempt
from stepscope.format.errors import StepscopeError, reason
from stepscope.format.exit_codes import GATE_UNDECIDED, STOPPED
from stepscope.format.layout import DEFAULT_ROOT, Manifest, RunFolder
from stepscope.format.processes import HEARTBEAT_SECONDS, ProcessRecord
from stepscope.format.settings import Settings
from stepscope.format.stop_request import stopping_rule
from stepscope.probe import startup
from stepscope.probe.companion import Companion
from stepscope.probe.faults import say
from stepscope.supervisor.command import Command
from stepscope.supervisor.signals import Relay, exit_like

_BOOT_FOLDER = Path(startup.__file__).with_name("boot")
_PR_SET_PDEATHSIG = 1


def launch(command: Command, settings: Settings, out: str | None, *, resume: bool = False) -> NoReturn:
    """Run a command to its end, and exit as it did, unless `stop_on` or `fail_on` says otherwise."""
    if startup.is_disabled():
        if settings.fail_on:
            say(f"{startup.DISABLE_VARIABLE} is set, so --fail-on {settings.fail_on} checks nothing.")
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(command.arguments[0], command.arguments)
    manifest = Manifest.new(command.name, command.arguments, settings)
    try:
        folder, manifest, record = begin_attempt(out, manifest, resume)
    except OSError as error:
        raise StepscopeError(
            f"cannot create the run in {out or DEFAULT_ROOT}: {reason(error)}. Choose another folder with --out."
        ) from None

    verdict = None
    with contextlib.suppress(KeyboardInterrupt):
        with Relay() as relay:
            script = _start(command, folder, manifest, record)
            monitor = Companion(folder, manifest, record.attempt, script.pid)
            while not relay.wait(script, HEARTBEAT_SECONDS):
                monitor.check()
                _save(record, folder)
            _note_end(record, folder, script.returncode)
        verdict = monitor.finish()
    if verdict == STOPPED or stopping_rule(folder, record.attempt) is not None:
        exit_like(STOPPED)
    if script.returncode == 0 and settings.fail_on and verdict is None:
        say(f"--fail-on {settings.fail_on} cannot pass the run: the diagnosis was not finished.")
        verdict = GATE_UNDECIDED
    exit_like(script.returncode or verdict or 0)


def _start(command: Command, folder: RunFolder, manifest: Manifest, record: ProcessRecord) -> subprocess.Popen[bytes]:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOT_FOLDER), os.environ.get("PYTHONPATH")])),
        startup.RUN_VARIABLE: str(folder.path),
        startup.MANIFEST_VARIABLE: manifest.to_json(),
        startup.ATTEMPT_VARIABLE: str(record.attempt),
    }
    for plan in manifest.settings.windows() if manifest.settings.profiling else ():
        if plan.part == "start":
            environment[startup.PROFILE_VARIABLE] = f"{plan.profiler} {plan.timer}"
    try:
        return subprocess.Popen(command.arguments, env=environment, close_fds=False, preexec_fn=_ending_with_us())
    except OSError as error:
        _note_end(record, folder, 126)
        raise StepscopeError(
            f"cannot start {command.arguments[0]}: {reason(error)}. Check that it runs by itself."
        ) from None


def _ending_with_us() -> Callable[[], None] | None:
    """SIGKILL cannot be passed on, so on Linux the kernel does it: `kill -9` of this process ends the script."""
    if sys.platform != "linux":
        return None
    prctl, launcher = ctypes.CDLL(None).prctl, os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != launcher:
            os._exit(1)

    return arrange


def _note_end(record: ProcessRecord, folder: RunFolder, returncode: int) -> None:
    record.ended = time.time()
    if returncode >= 0:
        record.exit_code = returncode
    else:
        names = {member.value: member.name for member in signal.Signals}
        record.signal = names.get(-returncode, f"signal {-returncode}")
    _save(record, folder)


def _save(record: ProcessRecord, folder: RunFolder) -> None:
    with contextlib.suppress(OSError):  # A full disk is the probe's to warn of.
        folder.workers.mkdir(parents=True, exist_ok=True)
        record.save(folder)
