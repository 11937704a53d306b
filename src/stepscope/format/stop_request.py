"""`control/stop.json`: the monitor's word that a finding ends the job."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Mapping
from typing import Any

from stepscope.format.files import replace_file, strict_json
from stepscope.format.layout import RunFolder


def request_stop(folder: RunFolder, attempt: int, finding: Mapping[str, Any]) -> None:
    folder.stop_request.parent.mkdir(parents=True, exist_ok=True)
    request = {"attempt": attempt, "time": time.time(), "finding": dict(finding)}
    replace_file(folder.stop_request, strict_json(request, indent=2))


def stopping_rule(folder: RunFolder, attempt: int) -> str | None:
    """The rule that stopped this attempt, if one did."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        request = json.loads(folder.stop_request.read_bytes())
        if request["attempt"] == attempt:
            return str(request["finding"]["rule"])
    return None


def retire_stop_request(folder: RunFolder, attempt: int) -> None:
    """Set an ended attempt's request aside: a probe asks only whether the file exists."""
    with contextlib.suppress(FileNotFoundError):
        folder.stop_request.replace(folder.stop_request.with_name(f"stop.{attempt}.json"))
