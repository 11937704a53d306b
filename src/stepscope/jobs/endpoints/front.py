"""An endpoint's own process. It speaks HTTP and keeps the record, and runs none of the user's code."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import uvicorn

from stepscope.format.errors import StepscopeError, reason
from stepscope.format.processes import HEARTBEAT_SECONDS, ProcessRecord
from stepscope.jobs import environments
from stepscope.jobs.endpoints.app import application
from stepscope.jobs.endpoints.plan import Plan
from stepscope.jobs.endpoints.pool import Pool, log, process_group
from stepscope.jobs.endpoints.state import HOST, Endpoint, State

_FINISH_SECONDS = 5  # For the requests that are under way at the end.
_CONNECTIONS = 128  # Each may hold a body in memory.


def main() -> None:
    fields, created = json.load(sys.stdin)
    plan = Plan(**fields)
    endpoint = Endpoint(plan.name)
    if os.fork():
        os._exit(0)  # Now the server is nobody's child, so a notebook's kernel does not take it along.
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    listener = socket.socket(proto=socket.IPPROTO_TCP)  # asyncio sets TCP_NODELAY only if the protocol is named.
    listener.bind((HOST, 0))
    listener.listen()
    state = State(created=created, port=listener.getsockname()[1], process=ProcessRecord("launcher", "front"))
    record = _Record(endpoint, state)
    record.update()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # The caller waits for this pipe to close.
    threading.Thread(target=record.beat, daemon=True).start()
    try:
        if environments.has_requirements(endpoint.code):
            plan.python = _environment(plan, endpoint)
        failure = asyncio.run(_serve(plan, endpoint, listener, record))
    except StepscopeError as error:
        failure = str(error)
    except Exception as error:
        log.exception("the server crashed")
        failure = f"its server crashed ({reason(error)})"
    log.info("ending: %s", failure)
    if endpoint.holds(state) and record.state.status == "starting":  # Only the log is of use now.
        for folder in (endpoint.model, endpoint.environment):
            shutil.rmtree(folder, ignore_errors=True)
    record.update(status="failed", failure=failure)


class _Record:
    def __init__(self, endpoint: Endpoint, state: State) -> None:
        self.state, self._endpoint, self._lock = state, endpoint, threading.Lock()

    def update(self, **changes: Any) -> bool:
        with self._lock:
            self.state = replace(self.state, **changes)
            return self._endpoint.save(self.state)

    def beat(self) -> None:
        """A server whose folder is gone could never be found again, so it ends."""
        while self.update():
            time.sleep(HEARTBEAT_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)


def _environment(plan: Plan, endpoint: Endpoint) -> str:
    def install(command: list[str]) -> int:
        with process_group() as group:
            return subprocess.call(command, cwd=endpoint.code, env=os.environ | plan.variables, process_group=group)

    log.info("installing requirements.txt into %s", endpoint.environment)
    return environments.create(plan.python, endpoint.code, endpoint.environment, install)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again at its end, before the workers have closed their hooks.


async def _serve(plan: Plan, endpoint: Endpoint, listener: socket.socket, record: _Record) -> str:
    """Returns why it has ended."""
    pool, cause = Pool(plan, endpoint.model), "its server stopped"
    server = _Server(
        uvicorn.Config(
            application(pool, plan.largest_bytes),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="warning",
            limit_concurrency=_CONNECTIONS,
            timeout_graceful_shutdown=_FINISH_SECONDS,
        )
    )

    def stop(why: str) -> None:
        nonlocal cause
        cause, server.should_exit = why, True

    async def announce() -> None:
        await pool.loaded.wait()
        record.update(status="running")
        log.info("serving at %s", record.state.url)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop, f"its server was ended by {number.name}")
    workers, announcing = asyncio.create_task(pool.run()), asyncio.create_task(announce())
    workers.add_done_callback(lambda _: stop(cause))
    await server.serve([listener])
    announcing.cancel()
    workers.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await workers
    return cause
