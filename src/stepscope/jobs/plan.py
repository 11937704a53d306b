"""All that a job is to do. It reaches the keeper through a pipe and is not stored, since it may hold secrets."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from stepscope.format.settings import Settings


@dataclass(frozen=True)
class Host:
    name: str
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)  # On top of the caller's.


@dataclass(frozen=True)
class Plan:
    """Paths are absolute, apart from `out`."""

    name: str
    hosts: list[Host]
    settings: Settings
    out: str | None = None
    resume: bool = False
    directory: str | None = None  # Where the script runs. By default, where the caller does.
    time_limit: float | None = None  # In seconds.

    # Before the script.
    downloads: dict[str, str] = field(default_factory=dict)  # Each file, with the URI that it is fetched from.
    environment: tuple[str, str] | None = None  # An interpreter, and a folder for one that has the requirements too.
    companions: list[list[str]] = field(default_factory=list)  # Commands that run beside it until their stdin closes.

    # After it, however it ended.
    hook_run: str | None = None  # The folder of a smdebug hook, to be marked as ended and sealed.
    model: tuple[str, list[str]] | None = None  # An archive, and the folders that go into it.
    archives: dict[str, list[str]] = field(default_factory=dict)  # More of those, made only if they hold a file.
    uploads: dict[str, str] = field(default_factory=dict)  # Each URI, with the folder that is copied there.
    outgoing: str | None = None  # A folder of `<scheme>/<bucket>/<key>`, each of which goes there.
    scratch: list[str] = field(default_factory=list)  # Folders to delete.

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        values = json.loads(text)
        hosts = [Host(**host) for host in values["hosts"]]
        return cls(**{**values, "hosts": hosts, "settings": Settings(**values["settings"])})
