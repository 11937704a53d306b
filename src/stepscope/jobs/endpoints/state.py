"""An endpoint's folder, and the record in it that says where its server listens and how it is doing."""

from __future__ import annotations

import contextlib
import json
import shutil
import time
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from stepscope.format.errors import StepscopeError, reason
from stepscope.format.files import claim_file, replace_file, strict_json
from stepscope.format.home import home, is_name
from stepscope.format.processes import ProcessRecord

HOST = "127.0.0.1"


def _root() -> Path:
    return home() / "endpoints"


def names() -> list[str]:
    return sorted(file.parent.name for file in _root().glob("*/endpoint.json") if is_name(file.parent.name))


@dataclass
class State:
    """`process` answers for the endpoint: first the caller, while it unpacks the model, and then the front."""

    status: Literal["starting", "running", "failed"] = "starting"
    created: float = field(default_factory=time.time)
    port: int | None = None
    failure: str | None = None
    process: ProcessRecord = field(default_factory=lambda: ProcessRecord("launcher", "caller"))

    @property
    def url(self) -> str | None:
        return None if self.port is None or self.status == "failed" else f"http://{HOST}:{self.port}"


class Endpoint:
    def __init__(self, name: str) -> None:
        if not is_name(name):
            raise StepscopeError(f"{name!r} cannot name an endpoint. Use up to 63 letters, digits and inner hyphens.")
        self.name = name
        self.folder = _root() / name
        self.model = self.folder / "model"
        self.code = self.model / "code"
        self.environment = self.folder / "environment"
        self.log = self.folder / "server.log"
        self._record = self.folder / "endpoint.json"

    def state(self) -> State:
        """A killed server cannot write that it is dead, so the kernel is asked."""
        state = self.stored()
        if state.status == "failed" or state.process.is_alive():
            return state
        if (latest := self.stored()).process.pid != state.process.pid or latest.status == "failed":
            return self.state()  # It had handed over, or said why it ends.
        return replace(state, status="failed", failure="its server was killed, or the machine was restarted")

    def stored(self) -> State:
        try:
            stored = json.loads(self._record.read_bytes())
            return State(**{**stored, "process": ProcessRecord.from_stored(stored["process"])})
        except (FileNotFoundError, NotADirectoryError):
            known = f"There are: {', '.join(names())}." if names() else "`deploy` starts one."
            raise StepscopeError(f"there is no endpoint {self.name!r}. {known}") from None
        except (OSError, ValueError, TypeError, KeyError) as error:
            return State("failed", failure=f"{self._record} cannot be read ({reason(error)})")

    def claim(self) -> State:
        """Take the name. An endpoint that has failed gives it up."""
        if self.name in names() and self.state().status == "failed":
            self.remove()
        state = State()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not claim_file(self._record, _encoded(state)):
            raise StepscopeError(
                f"the endpoint {self.name} exists already. Choose another name, or end it: stepscope stop {self.name}"
            )
        return state

    def save(self, state: State) -> bool:
        """False if the endpoint was deleted meanwhile, or its name has gone to another."""
        if not self.holds(state):
            return False
        state.process.heartbeat = time.time()
        with contextlib.suppress(OSError):  # A full disk need not end the serving.
            replace_file(self._record, _encoded(state))
        return True

    def holds(self, state: State) -> bool:
        try:
            return bool(json.loads(self._record.read_bytes())["created"] == state.created)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return False
        except OSError:
            return True  # Such as too many open files, which passes.

    def remove(self) -> None:
        """The name is free at once, however long a large model takes to delete."""
        bin_ = self.folder.with_name(f".deleted-{uuid.uuid4().hex}")
        try:
            self.folder.rename(bin_)
        except FileNotFoundError:
            return
        except OSError as error:
            raise StepscopeError(f"cannot delete {self.folder}: {reason(error)}. Run this as its owner.") from None
        shutil.rmtree(bin_, ignore_errors=True)


def _encoded(state: State) -> str:
    return strict_json(asdict(state), indent=2)
