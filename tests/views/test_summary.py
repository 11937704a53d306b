import io
import math
import re
import time

import pyte
import pytest
from support import planted, profiles
from support.planted import FAULTS
from support.planted.machine import START
from support.rows import add_worker, step, steps, stored_run

from stepscope.rules.engine import diagnose
from stepscope.store.reader import Store
from stepscope.views import gate, terminal
from stepscope.views.overview import Overview
from stepscope.views.summary import summary

HOSTILE = "[bold red]x[/]\x1b[2J\x1b]0;title\x07\r\n\u202e\udcff層"


def printed(folder, width=80, encoding="utf-8", **options):
    store, stream = Store(folder.path), io.TextIOWrapper(io.BytesIO(), encoding)
    terminal.show(summary(Overview(store, diagnose(store)), width, **options), stream)
    return stream.buffer.getvalue().decode(encoding)


def many_findings(count):
    return [row for line in range(count) for row in planted.gradients_not_cleared(where=f"train.py:{line}")]


def crash(kind="ValueError", message="bad shape"):
    return {"exit_code": 1, "exception": {"type": kind, "message": message, "traceback": ""}}


def test_the_summary_tells_what_where_and_the_fix():
    folder = stored_run("run", planted.gradients_not_cleared(), planted.loss_not_decreasing())
    folder.report.touch()
    assert printed(folder).splitlines() == [
        "── stepscope · train.py · finished · 300 steps · 5.0 s ".ljust(80, "─"),
        "Found 1 error.",
        "error   gradients_not_cleared · step 1 · SGD · train.py:41",
        "        This backward pass added to gradients that the last update had already",
        "        used, so updates follow the sum of old and new batches.",
        "        This explains: loss_not_decreasing",
        "        Fix: Call optimizer.zero_grad() once for each update, before its first",
        "        backward().",
        "Loss    2.31 → 2.3 in training",
        "Time    10 ms a step: backward 40%, forward 30%, data 10%, optimizer 10%",
        "Cost    0 ms in all, within the second set aside for the first steps",
        "Unseen  activations, gradients, weights",
        "Report  run/report.html",
    ]


@pytest.mark.parametrize("count", [0, 2, 3, 4, 9, 60])
@pytest.mark.parametrize(
    ("path", "ending"), [("run", {}), ("deep/" * 40 + "run", crash(message="long " * 200))], ids=["plain", "crowded"]
)
def test_the_summary_fits_one_screen_and_has_no_empty_rows(count, path, ending):
    counted = steps(planted.learning(), samples=512, tokens=2**20, communication_ms=0.5)
    folder = stored_run(path, [*many_findings(count), *counted, *profiles.system(time.time())], name="n" * 90, **ending)
    folder.report.touch()
    text, screen = printed(folder), pyte.Screen(80, 24)
    pyte.Stream(screen).feed(text.replace("\n", "\r\n"))
    assert screen.display[0].startswith("── stepscope"), "the top has scrolled away"
    assert all(line[8:].strip() and len(line) <= 80 for line in text.splitlines()[:-1])
    assert ("Fix:" in text) == (count > 0)


def test_findings_that_do_not_fit_are_counted_and_check_has_them_all():
    folder = stored_run("run", many_findings(60))
    brief = printed(folder)
    assert f"And {60 - brief.count('gradients_not_cleared')} more." in brief
    assert printed(folder, fit_screen=False).count("Fix:") == 60


@pytest.mark.parametrize("rule", FAULTS)
@pytest.mark.parametrize("width", [40, 80])
def test_check_cuts_no_finding_short(rule, width):
    folder = stored_run("run", FAULTS[rule]())
    (finding,) = diagnose(Store(folder.path)).findings
    text = "".join(printed(folder, width, fit_screen=False).split())
    assert "".join(finding.message.split()) in text
    assert "".join(finding.fix.split()) in text


@pytest.mark.parametrize(
    ("rows", "ending", "verdict"),
    [
        (steps(planted.learning()), {}, r"No problem found: \d+ rules clear, \d+ without data."),
        ([], {}, "No training was seen, so there is nothing to diagnose."),
        ([step(0, None)], {}, "No rule had enough data for a verdict."),
        ([step(0)], crash(), "The script crashed with ValueError. No rule found a cause."),
        ([], {"signal": "SIGKILL"}, "The script was killed by SIGKILL. No training step was seen."),
        (many_findings(2) + planted.dataloader(), {}, "Found 2 errors and 1 warning."),
    ],
)
def test_the_verdict_claims_no_more_than_is_known(rows, ending, verdict):
    assert re.fullmatch(verdict, printed(stored_run("run", *filter(None, [rows]), **ending)).splitlines()[1])


def test_a_run_that_merely_did_not_hang_does_not_pass_the_gate():
    store = Store(stored_run("run", [step(0, None)]).path)
    assert gate.refusal(Overview(store, diagnose(store)), "error").message.endswith("no rule had enough data.")


def test_a_nan_on_one_of_two_workers_is_not_averaged_away():
    folder = stored_run("run", steps([2, 1, 0.5]), worker="rank0")
    add_worker(folder, "rank1", steps([2, 1, math.nan]))
    text = printed(folder)
    assert "3 steps · 2 workers" in text
    assert "non_finite · step 2 · loss · train.py:9 · rank1" in text
    assert "2 → NaN in training" in text


def test_the_summary_tells_throughput_and_even_a_small_wait_for_other_ranks():
    rows = profiles.timed_steps(START, data_ms=38.0, tokens=64_000)
    text = " ".join(printed(profiles.launched("run", START, 5, rows, rows)).split())
    assert (
        "Time 100 ms a step, 640 samples/s, 1.28 million tokens/s: "
        "data 38%, backward 30%, forward 20%, optimizer 5%, communication 2% "
    ) in text


def test_a_layer_that_has_only_a_number_is_called_a_layer():
    assert "dead_relu · step 10 · layer 3\n" in printed(stored_run("run", planted.dead_relu(name="3")))


def test_hostile_names_stay_text():
    folder = stored_run("run", planted.non_finite(layer=HOSTILE), name=HOSTILE, **crash(HOSTILE, HOSTILE))
    calm = stored_run("calm", [step(0)], **crash(HOSTILE))
    for text in map(printed, (folder, calm)):
        assert "[bold red]x[/]?[2J" in text
        assert text.replace("\n", "").isprintable()


def test_a_terminal_without_unicode_gets_plain_marks():
    text = printed(stored_run("run", steps([2, 1])), encoding="ascii")
    assert text.startswith("-- stepscope | train.py") and "?" not in text
