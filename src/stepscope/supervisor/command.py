"""Work out which command to run, and refuse one that cannot run before anything is created."""

from __future__ import annotations

import difflib
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stepscope.format.errors import StepscopeError

_TOOL_RECEIPTS = ("pipx_metadata.json", "uv-receipt.toml")


class Command(NamedTuple):
    name: str  # What the run is called after.
    arguments: list[str]


def for_script(script: str, arguments: Sequence[str], python: str | None) -> Command:
    path = Path(script)
    if not path.exists():
        if shutil.which(script):
            raise StepscopeError(f"{script} is a program, not a script. Write: stepscope run -- {script} ...")
        siblings = [found.name for found in path.parent.glob("*.py")]
        nearest = difflib.get_close_matches(path.name, siblings, n=1)
        way_out = f"Did you mean {path.with_name(nearest[0])}?" if nearest else "Check the path."
        raise StepscopeError(f"the script {script} does not exist. {way_out}")
    if path.is_dir() and not (path / "__main__.py").exists():
        raise StepscopeError(f"{script} is a folder. Name the training script inside it.")
    if path.suffix in (".sh", ".bash"):
        raise StepscopeError(f"{script} is a shell script. Write: stepscope run -- bash {script}")
    if path.suffix == ".ipynb":
        raise StepscopeError(f"{script} is a notebook. Call stepscope.watch() in it, or export it as a script.")
    return Command(path.resolve().name if path.is_dir() else path.name, [interpreter(python), script, *arguments])


def for_module(module: str, arguments: Sequence[str], python: str | None) -> Command:
    return Command(module, [interpreter(python), "-m", module, *arguments])


def for_program(arguments: Sequence[str]) -> Command:
    program = arguments[0]
    if not shutil.which(program):
        if program.endswith(".py") and os.path.isfile(program):
            raise StepscopeError(f"{program} is not executable. Leave out the --: stepscope run {program}")
        if len(arguments) == 1 and len(words := program.split()) > 1 and shutil.which(words[0]):
            raise StepscopeError(f"that is a line for a shell. Write: stepscope run -- sh -c {shlex.quote(program)}")
        raise StepscopeError(f"the command {program} was not found, or is not executable. Check its name and PATH.")
    named = next((argument for argument in arguments if argument.endswith((".py", ".sh"))), program)
    return Command(os.path.basename(named), list(arguments))


def interpreter(python: str | None) -> str:
    if python is not None:
        found = shutil.which(os.path.expanduser(python))
        if found is None:
            raise StepscopeError(f"--python {python} is not an executable. Give the path of an interpreter.")
        return found
    # Installed as a tool, our own environment has no framework: the user's is the one on PATH.
    if any((Path(sys.prefix) / receipt).exists() for receipt in _TOOL_RECEIPTS):
        return shutil.which("python") or shutil.which("python3") or sys.executable
    return sys.executable
