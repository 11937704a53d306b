"""Users' own rules: where they come from, and what they cannot harm."""

import json
from pathlib import Path

import pytest
from support import planted, rows
from support.commands import python, stepscope, write
from support.custom_rules import HEAD, TOO_HOT, broken, install
from support.jobs import TINY_TRAINING

from stepscope import open as open_run
from stepscope.format.rows import ScalarRow
from stepscope.rules import custom

HOT = [ScalarRow("train", 3, 0.0, "heat", 150.0)]


def checked(command, *options):
    return json.loads(command("check", "run", "--json", *options).stdout)


def recorded_with(**settings):
    folder = rows.stored_run("run", HOT, planted.dead_relu())
    manifest = json.loads(folder.manifest.read_text())
    manifest["settings"].update(settings)
    folder.manifest.write_text(json.dumps(manifest))


@pytest.fixture
def package(monkeypatch, tmp_path):
    def install_package(module, source):
        write(f"site/{module}.py", source)
        write("site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
        write("site/mine-1.dist-info/entry_points.txt", f"[stepscope.rules]\nmine = {module}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        custom.entry_points.cache_clear()

    yield install_package
    custom.entry_points.cache_clear()


@pytest.mark.parametrize(("limit", "outcome"), [(100, "fired"), (160, "clear")])
def test_a_rule_from_a_file_is_listed_and_takes_parameters(command, monkeypatch, limit, outcome):
    install(TOO_HOT + "print('loaded')", f"[rules.too_hot]\nlimit = {limit}")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    rows.stored_run("run", HOT)
    assert checked(command, "--config", "../stepscope.toml")["rules"]["too_hot"] == outcome
    assert "custom\n  too_hot" in command("rules").stdout
    assert "limit = 100.0" in command("rules", "too-hot").stdout


def test_a_rule_from_an_entry_point_needs_no_setting(command, package):
    package("hot_rules", HEAD + TOO_HOT)
    rows.stored_run("run", HOT)
    assert [finding.rule for finding in open_run("run").findings] == ["too_hot"]
    assert "too_hot" in command("rules").stdout


def test_a_broken_entry_point_only_fails(command, package):
    package("sick_rules", "import missing_module")
    rows.stored_run("run", planted.dead_relu())
    outcomes = checked(command)["rules"]
    assert (outcomes["mine (entry point)"], outcomes["dead_relu"]) == ("failed", "fired")
    listed = command("rules")
    assert listed.returncode == 0 and "missing_module" in listed.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def (", "mine.py: SyntaxError: invalid syntax (mine.py, line 5)"),
        ("import missing_module", "mine.py:5: ModuleNotFoundError"),
        ("sys.exit(0)", "mine.py:5: SystemExit"),
        ("", "defines no rule"),
        ("class Half(Rule):\n    def observe(self, new): pass", "needs the method findings"),
        (TOO_HOT.replace("@dataclass", ""), "needs @dataclass"),
        (TOO_HOT.replace("TooHot", "Overfit"), "overfit, which exists already"),
        (TOO_HOT.replace("self.first = {}", "1 / 0"), "too_hot cannot start: ZeroDivisionError"),
    ],
)
def test_a_broken_file_gives_one_line(command, source, message):
    install(source)
    done = command("run", write("train.py", ""))
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and message in line


def test_a_rule_that_is_off_until_configured_says_so_and_shows_defaults_as_toml(command):
    more = 'opt_in = True\n    name_regex: str = parameter("a\\\\.b", "x")\n    strict: bool = parameter(False, "y")'
    install(TOO_HOT.replace("    limit:", f"    {more}\n    limit:"))
    page = command("rules", "too_hot").stdout
    assert all(text in page for text in ("Off until configured", 'name_regex = "a\\\\.b"', "strict = false"))
    assert "Add [rules.too_hot]" in command("run", "--stop-on", "too_hot", write("train.py", "")).stderr


def test_a_run_cannot_have_its_own_code_executed(command, monkeypatch, tmp_path):
    recorded_with(rule_files=[str(tmp_path / "run/mine.py")])
    monkeypatch.chdir("run")
    install(TOO_HOT + f"pathlib.Path({str(tmp_path / 'executed')!r}).touch()")
    for folder, run in ((tmp_path / "run", "."), (tmp_path, "run")):
        monkeypatch.chdir(folder)
        for arguments in (["check", run], ["ls", run], ["compare", run, run], ["report", run]):
            assert command(*arguments).returncode == 0
        assert [finding.rule for finding in open_run(run).findings] == ["dead_relu"]
    assert "mine.py failed (not run, because the local settings" in command("check", "run").stderr

    install()  # The local file of that name is used, never the run's.
    assert checked(command)["rules"]["too_hot"] == "fired"
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (broken(observe="while True: pass"), "no answer within"),
        (broken(findings="time.sleep(300)"), "no answer within"),
        (broken(observe="sys.exit(0)"), "SystemExit"),
        (broken(findings="return None"), "must return a list"),
        (broken(findings="return [self.finding('fatal', 0, 'a', message='b', fix='c')]"), "severity 'fatal'"),
        (broken(findings="return [self.finding('error', 0, 3, message='b', fix='c')]"), "must be text"),
        (broken(observe="new.scalars['value'] = 0; print('noise'); 1 / 0"), "ZeroDivisionError"),
    ],
    ids=["spins", "sleeps", "exits", "no list", "bad severity", "bad subject", "changes its rows"],
)
def test_a_rule_that_misbehaves_is_failed_and_harms_no_other(command, source, why):
    install(source + TOO_HOT, "rule_timeout = 1.5")
    rows.stored_run("run", HOT, planted.dead_relu())
    done = command("check", "run", "--json", "--config", "stepscope.toml")
    outcomes = json.loads(done.stdout)["rules"]
    assert [outcomes[name] for name in ("broken", "too_hot", "dead_relu")] == ["failed", "fired", "fired"]
    assert done.returncode == 0 and why in done.stderr


@pytest.mark.parametrize(("pattern", "subjects"), [("a*", ["b[0]"]), ("b[0]", ["act"]), ("*", [])])
def test_an_ignored_tensor_hides_no_other(command, pattern, subjects):
    rows.stored_run("run", planted.dead_relu(), planted.dead_relu(name="b[0]", position=1))
    found = checked(command, "--config", write("s.toml", f'ignore_tensors = ["{pattern}"]'))["findings"]
    assert [finding["subject"] for finding in found] == subjects


def test_a_nan_is_reported_even_in_an_ignored_tensor(command):
    rows.stored_run("run", planted.non_finite())
    assert checked(command, "--config", write("s.toml", 'ignore_tensors = ["*"]'))["rules"]["non_finite"] == "fired"


def test_check_gives_what_the_live_run_gave_even_beside_a_rule_that_hangs(command):
    install(broken(observe="time.sleep(300)") + TOO_HOT, "rule_timeout = 2")
    source = """
import os, stepscope, time
model.zero_grad = lambda: None
for _ in range(30): step()
stepscope.log(heat=200)
while not os.path.exists("run/findings.json"):  # So that the rules have the rows in several pieces.
    time.sleep(0.02)
for _ in range(30): step()
"""
    done = stepscope("run", "--out", "run", write("train.py", TINY_TRAINING + source))
    assert done.returncode == 0 and "rule broken (failed)" in done.stderr
    live = json.loads(Path("run/findings.json").read_text())
    assert {"gradients_not_cleared", "too_hot"} <= {finding["rule"] for finding in live["findings"]}
    assert checked(command) == live
    assert "no answer within 2 s" in Path("run/report.html").read_text()


def test_a_call_that_was_given_up_in_its_sleep_does_not_freeze_a_later_profiler():
    script = """
        import cProfile, time
        from stepscope.rules.time_limit import call_within

        assert isinstance(call_within(lambda: time.sleep(600), 0.1), TimeoutError)
        print(cProfile.Profile().runcall(lambda: "went on"))
    """
    assert python(write("script.py", script), timeout=60).stdout == "went on\n"
