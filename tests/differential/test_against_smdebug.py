"""The same programs under smdebug 1.0.34 and under stepscope. `make test-originals` installs it and runs these."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from support.commands import execute
from support.needs import ROOT, lacking

HERE = Path(__file__).parent
ORIGINAL = Path(os.environ.get("SMDEBUG_PYTHON", ROOT / ".venv-smdebug/bin/python"))
SET_UPS = re.findall(r"^@set_up\ndef (\w+)", (HERE / "set_ups.py").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    if not ORIGINAL.exists():
        lacking("smdebug in .venv-smdebug")
    theirs, ours = tmp_path_factory.mktemp("original"), tmp_path_factory.mktemp("ours")
    for command in ((ORIGINAL, "original", theirs), (sys.executable, "ours", ours, theirs)):
        done = execute(command[0], HERE / "side.py", *command[1:], cwd=command[2], timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr == ""
    return [json.loads((folder / "answers.json").read_text()) for folder in (theirs, ours)]


def assert_same(found, expected):
    """Bit for bit. The comparison is of text, in which NaN equals itself."""
    assert found.keys() == expected.keys()
    for question in expected:
        assert json.dumps(found[question], sort_keys=True) == json.dumps(expected[question], sort_keys=True), question


@pytest.mark.parametrize("set_up", SET_UPS)
def test_our_hook_and_trial_say_what_the_originals_do(answers, set_up):
    theirs, ours = answers
    assert bool(theirs[set_up][0]["names"]) == (set_up != "dry_run")
    assert_same(ours[set_up][0], theirs[set_up][0])


@pytest.mark.parametrize("set_up", [name for name in SET_UPS if name != "never_closed"])
def test_our_trial_reads_the_originals_folder_as_its_own_does(answers, set_up):
    theirs, ours = answers
    assert_same(ours[set_up][1], theirs[set_up][0])
