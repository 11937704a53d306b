"""Running the real command."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

STEPSCOPE = [sys.executable, "-m", "stepscope"]


def write(name, source):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return str(path)


def execute(*command, env=None, stdin="", timeout=240, **options):
    return subprocess.run(
        [str(part) for part in command],
        env={**os.environ, **(env or {})},
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        **options,
    )


def stepscope(*arguments, **options):
    return execute(*STEPSCOPE, *arguments, **options)


def python(*arguments, **options):
    return execute(sys.executable, *arguments, **options)


def warnings_in(stderr):
    return [line for line in stderr.splitlines() if line.startswith("stepscope: ")]


def before_summary(stderr):
    """What the script itself wrote to stderr."""
    return stderr.rpartition("\n── stepscope · ")[0]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
