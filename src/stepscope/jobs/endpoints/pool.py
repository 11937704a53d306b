"""The workers, as the front sees them. One that crashes or hangs is replaced."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from stepscope.format.errors import StepscopeError, reason
from stepscope.jobs.endpoints.messages import SIZES, Message, refusal
from stepscope.jobs.endpoints.plan import Plan

BOOT = str(Path(__file__).with_name("boot.py"))

_CLOSE_SECONDS = 15.0  # A hook seals its run when its process ends.
_STACK_SECONDS = 0.2
_RETRY_SECONDS = 1.0
_RELOADS = 3

log = logging.getLogger("stepscope.endpoint")


@contextlib.contextmanager
def process_group() -> Iterator[int]:
    """All in it are killed when the block ends, or when this process does, be it by SIGKILL."""
    guard = "trap '' HUP INT TERM; read nothing; kill -KILL 0"
    with subprocess.Popen(["/bin/sh", "-c", guard], stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            with contextlib.suppress(OSError):  # The leader is not reaped yet, so the number is still ours.
                os.killpg(leader.pid, signal.SIGKILL)


class _Lost(Exception):
    """The worker is gone. `status` is what its request gets."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Worker:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process, self._reader, self._writer = process, reader, writer
        self.is_ready = self.was_asked = False

    async def ask(self, message: Message, seconds: float) -> Message:
        # A child that it forked may hold the socket open, so its end is watched as well.
        exchange, end = asyncio.create_task(self._exchange(message)), asyncio.create_task(self.process.wait())
        try:
            done, _ = await asyncio.wait((exchange, end), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._signal(signal.SIGKILL)  # The server ends, and a busy worker would not notice.
            raise
        finally:
            exchange.cancel()
            end.cancel()
        if exchange in done and (answer := exchange.result()) is not None:
            return answer
        self.is_ready = False
        if done:
            raise _Lost(500, f"the worker {await self.close()}")
        self._signal(signal.SIGUSR1)
        await asyncio.sleep(_STACK_SECONDS)
        self._signal(signal.SIGKILL)
        raise _Lost(504, f"the worker did not answer within {seconds:g} s, and was killed")

    async def _exchange(self, message: Message) -> Message | None:
        with contextlib.suppress(OSError, EOFError):
            self._writer.write(message.head())
            self._writer.write(message.body)
            sizes = SIZES.unpack(await self._reader.readexactly(SIZES.size))
            return Message.parse(*[await self._reader.readexactly(size) for size in sizes])
        return None

    async def close(self) -> str:
        """Hang up, which a worker takes for the sign to leave. Says how it ended."""
        self.is_ready = False
        self._writer.transport.abort()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), _CLOSE_SECONDS)
        self._signal(signal.SIGKILL)
        code = await self.process.wait()
        names = {member.value: member.name for member in signal.Signals}
        return f"exited with code {code}" if code >= 0 else f"was killed by {names.get(-code, f'signal {-code}')}"

    def _signal(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):  # Not `send_signal`, which may reap it behind asyncio's back.
                os.kill(self.process.pid, number)


class Pool:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.loaded = asyncio.Event()  # Every worker has loaded the model once.
        self._plan, self._folder = plan, folder
        self._workers: dict[int, _Worker] = {}
        self._idle: asyncio.Queue[_Worker] = asyncio.Queue()

    @property
    def is_ready(self) -> bool:
        return any(worker.is_ready for worker in self._workers.values())

    async def answer(self, request: Message) -> Message:
        seconds = self._plan.request_seconds
        try:
            async with asyncio.timeout(seconds if self.is_ready else max(seconds, self._plan.load_seconds)):
                while not (worker := await self._idle.get()).is_ready:
                    pass
        except TimeoutError:
            return refusal(503, "no worker became free in time. Send fewer requests at once, or start more workers.")
        worker.was_asked = True
        try:
            answer = await worker.ask(request, seconds)
        except _Lost as lost:
            return refusal(lost.status, f"{lost}. A new one takes its place, and the log has the old one's stack.")
        self._idle.put_nowait(worker)
        return answer

    async def run(self) -> None:
        """Keep the workers until this is cancelled, or raise `StepscopeError` if the model cannot be loaded."""
        try:
            async with asyncio.TaskGroup() as group:
                for number in range(self._plan.workers):
                    group.create_task(self._keep(number))
        except* StepscopeError as errors:
            raise errors.exceptions[0] from None

    async def _keep(self, number: int) -> None:
        failures = 0
        while True:
            try:
                await self._live(number)
                failures = 0
            except StepscopeError as error:
                failures += 1
                if not self.loaded.is_set() or failures == _RELOADS:
                    raise
                log.error("%s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _live(self, number: int) -> None:
        with process_group() as group:
            worker = await self._start(group)
            try:
                await self._load(worker, number)
                self._workers[number] = worker
                self._idle.put_nowait(worker)
                log.info("worker %d is ready, as process %d", number, worker.process.pid)
                if len(self._workers) == self._plan.workers:
                    self.loaded.set()
                await worker.process.wait()
            finally:
                log.info("worker %d %s", number, ending := await worker.close())
        if not worker.was_asked:  # Replacing it without end would only burn a core.
            raise StepscopeError(f"the worker {ending} before its first request")

    async def _start(self, group: int) -> _Worker:
        plan, (ours, theirs) = self._plan, socket.socketpair()
        with theirs:
            try:
                process = await asyncio.create_subprocess_exec(
                    *(plan.python, "-u", BOOT, "stepscope.jobs.endpoints.worker", str(theirs.fileno())),
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, **plan.variables},
                    cwd=self._folder,
                    process_group=group,
                )
            except OSError as error:
                ours.close()
                raise StepscopeError(f"cannot start {plan.python}: {reason(error)}") from None
        return _Worker(process, *await asyncio.open_unix_connection(sock=ours))

    async def _load(self, worker: _Worker, number: int) -> None:
        plan = self._plan
        order = json.dumps([plan.service, {**plan.settings, "worker": number}])
        try:
            answer = await worker.ask(Message(order.encode(), {}), plan.load_seconds)
        except _Lost as lost:
            raise StepscopeError(f"while it loaded the model, {lost}") from None
        if answer.status != 200:
            raise StepscopeError(f"the model did not load: {answer.body.decode()}")
        worker.is_ready = True
