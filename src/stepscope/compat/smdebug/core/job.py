"""A training job's `debug-output`: which hook writes there, as which worker, and whether more is to come."""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, TypeVar

from stepscope.compat.smdebug.core.config_constants import CONFIG_FILE_PATH_ENV_STR, DEFAULT_SAGEMAKER_OUTDIR
from stepscope.compat.smdebug.core.json_config import local_path_in
from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.format.files import claim_file
from stepscope.format.home import runs_of_jobs
from stepscope.format.hook_names import END_MARKER
from stepscope.format.job_state import JOB_VARIABLE, JobState, read_job
from stepscope.format.layout import RunFolder

if TYPE_CHECKING:
    from stepscope.compat.smdebug.core.hook import BaseHook

_Hook = TypeVar("_Hook", bound="BaseHook")

hook: BaseHook | None = None  # The latest that was made for the job's folder, by the script or for it.
is_automatic = False  # It was made for the script, which has not asked for it.


def adopt(made: BaseHook | None, *, automatic: bool = False) -> None:
    global hook, is_automatic
    hook, is_automatic = made, automatic


def hand_over(kind: type[_Hook], json_file: str | None) -> _Hook | None:
    """Give a script that asks for the job's hook the one that is at work already."""
    if not is_automatic or type(hook) is not kind or json_file not in (None, os.environ.get(CONFIG_FILE_PATH_ENV_STR)):
        return None
    adopt(hook)
    return hook


def _folder() -> str | None:
    if os.environ.get("TRAINING_JOB_NAME") and os.environ.get(JOB_VARIABLE):
        with contextlib.suppress(SMDebugValueError):
            return local_path_in(os.environ.get(CONFIG_FILE_PATH_ENV_STR, ""))
    return None


def in_place_of(out_dir: str) -> str:
    """Scripts name the folder that SageMaker would have uploaded."""
    return (os.path.normpath(out_dir) == DEFAULT_SAGEMAKER_OUTDIR and _folder()) or out_dir


def owns(folder: str) -> bool:
    return (own := _folder()) is not None and os.path.realpath(own) == os.path.realpath(folder)


def _host() -> tuple[int, int]:
    with contextlib.suppress(KeyError, ValueError, AttributeError):
        hosts = json.loads(os.environ["SM_HOSTS"])
        return hosts.index(os.environ["SM_CURRENT_HOST"]), len(hosts)
    return 0, 1


def among_hosts(rank: int, size: int) -> tuple[int, int]:
    """Hosts that train alone, or each with a group of its own, count their workers on from one another."""
    host, hosts = _host()
    is_own_group = size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    return (host * size + rank, hosts * size) if is_own_group else (rank, size)


def claim_for_host(folder: RunFolder, worker: str) -> bool:
    """False if another host has that worker too. Only `torchrun` says whether a group spans the hosts."""
    host, hosts = _host()
    claim = folder.workers / f".{worker}.host"
    return hosts == 1 or claim_file(claim, str(host)) or claim.read_text() == str(host)


def state_of(folder: RunFolder) -> JobState | None:
    """Of the job whose output this is. None inside that job, whose script must not wait for its own end."""
    name = folder.path.parent.name
    if folder.path.name != "debug-output" or name == os.environ.get("TRAINING_JOB_NAME"):
        return None
    return read_job(RunFolder(runs_of_jobs() / name))


def is_under_way(folder: RunFolder) -> bool:
    return (state := state_of(folder)) is not None and not state.outcome and not (folder.path / END_MARKER).exists()
