"""The first process of a job. It forks the keeper, and each of the two ends the job if the other is killed."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys

from stepscope.format.layout import RunFolder
from stepscope.jobs import leftovers


def main() -> None:
    plan = sys.stdin.buffer.read()
    if os.fork():
        os._exit(0)  # Now the job is nobody's child, so a notebook's kernel does not take it along.
    answers, answer = os.pipe()
    guard, keeper = os.getpid(), os.fork()
    if keeper == 0:
        from stepscope.jobs.keeper import keep

        os.close(answers)
        keep(plan, answer, guard)
    os.close(answer)
    # A scheduler or a shutdown signals every process, and the keeper passes that on to the script.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    with open(answers, "rb") as pipe:
        line = pipe.readline()
    run = json.loads(line or "{}").get("run")
    with contextlib.suppress(OSError):  # The caller may have died.
        os.write(1, line)
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    os.chdir("/")
    if os.waitpid(keeper, 0)[1] and run is not None:
        leftovers.end(RunFolder(run), os.getsid(0))


if __name__ == "__main__":
    main()
