import sys
from subprocess import CompletedProcess

import pytest

from stepscope.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command in this process, which spares each test the imports. Not for one that starts a script."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["stepscope", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return CompletedProcess(arguments, stop.value.code, *capsys.readouterr())

    return command
