"""An environment made for one job, so that its `requirements.txt` changes nothing of the user's."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from stepscope.format.errors import StepscopeError

_ASK_SITES = """import site
print(*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages(), sep="\\n")"""
_ASK_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"


def interpreter_in(folder: Path) -> str:
    return str(folder / "bin" / "python")


def has_requirements(code: Path) -> bool:
    file = code / "requirements.txt"
    lines = file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines() if file.is_file() else []
    return any(line.strip() and not line.lstrip().startswith(b"#") for line in lines)


def create(python: str, code: Path, folder: Path, run: Callable[[list[str]], int] | None = None) -> str:
    """It sees the packages of `python` behind its own, as a container's image is. Returns its interpreter.

    `run` carries out the installation, with `code` as its working directory, and gives its exit code.
    """
    own, sites = interpreter_in(folder), _ask(python, "-c", _ASK_SITES).splitlines()
    has_pip = any(os.path.isdir(os.path.join(site, "pip")) for site in sites)
    _ask(python, "-m", "venv", "--clear", *["--without-pip"] * has_pip, str(folder))
    # pip leaves alone what lies outside the environment that it runs in.
    lines = "".join(f"import site; site.addsitedir({site!r})\n" for site in sites)
    Path(_ask(own, "-c", _ASK_PACKAGES).strip(), "zz-inherited.pth").write_text(lines)
    # The flags overrule a pip.conf that would send packages elsewhere.
    command = [own, "-m", "pip", "install", "--disable-pip-version-check", "--no-input", "--no-user", "--target="]
    command += ["--prefix", str(folder), "--requirement", "requirements.txt"]
    if status := run(command) if run else subprocess.call(command, cwd=code, stdin=subprocess.DEVNULL):
        raise StepscopeError(f"pip could not install requirements.txt (exit code {status}). The log has its reason.")
    return own


def _ask(*command: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd="/")
    if done.returncode:
        cause = (done.stderr.strip() or done.stdout.strip() or "no message").splitlines()[-1]
        raise StepscopeError(f"cannot make an environment for requirements.txt with {command[0]}: {cause}")
    return done.stdout
