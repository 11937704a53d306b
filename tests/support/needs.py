"""A test that lacks a program skips on a user's machine, and fails in CI."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or lacking(f"{names[0]} on PATH")


def old_python():
    """A Python 3.9 with NumPy, the oldest that the probe supports. `make test-old-python` makes one."""
    python = ROOT / ".venv-py39/bin/python"
    if not python.exists() or subprocess.run([python, "-c", "import numpy"], capture_output=True).returncode:
        lacking("Python 3.9 with NumPy in .venv-py39")
    return str(python)
