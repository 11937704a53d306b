"""Each demo takes seconds, so one test checks all of it."""

import json
import re
from pathlib import Path

from support.commands import stepscope, warnings_in
from support.needs import ROOT


def accuracy(done):
    return float(re.findall(r"accuracy ([\d.]+)%", done.stdout)[-1])


def test_the_demo_finds_its_bug_as_the_readme_shows(command):
    done = stepscope("demo")
    assert (done.returncode, warnings_in(done.stderr)) == (0, [])
    (folder,) = Path("stepscope-runs").glob("*-digits")
    stored = json.loads((folder / "findings.json").read_bytes())
    (finding,) = stored["findings"]
    assert (finding["rule"], finding["step"]) == ("gradients_not_cleared", 1)
    source = (ROOT / "src/stepscope/demos/digits.py").read_text().splitlines()
    assert source[int(finding["where"].rpartition(":")[2]) - 1].strip() == "loss.backward()"
    assert accuracy(done) < 50

    assert json.loads(command("check", "--json").stdout) == stored
    assert finding["fix"] in (folder / "report.html").read_text(encoding="utf-8")
    summary = done.stderr[done.stderr.rindex("── stepscope · ") :].splitlines()
    assert len(summary) < 24 and summary[-1] == f"Report  {folder}/report.html"
    assert "\n".join(summary[1:5]) in (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_fixed_demo_learns_and_is_found_healthy():
    done = stepscope("demo", "--fixed", "--out", "twin")
    assert (done.returncode, warnings_in(done.stderr)) == (0, [])
    assert accuracy(done) > 90
    assert "No problem found" in done.stderr
    assert json.loads(Path("twin/findings.json").read_bytes())["findings"] == []
