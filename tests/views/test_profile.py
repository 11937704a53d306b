"""The tables of what windows recorded, and their form in the terminal."""

import pytest
from support import profiles
from support.rows import event, span, stack, stored_run

from stepscope.store.reader import Store
from stepscope.views.profile import collectives, loader, operators, stacks
from stepscope.views.profile.recording import Recording
from stepscope.views.profile_text import describe


def recorded(*rows):
    return Recording(Store(stored_run("run", rows).path))


def cells(table):
    """By the first cell of each row, and then by heading."""
    return {row[0][0]: {c.title: text for c, (text, _) in zip(table.columns, row, strict=True)} for row in table.rows}


def printed(folder, request=None, width=80):
    return [line.plain for line in describe(Store(folder.path), request, width)]


def test_operators_are_summed_by_their_own_time_as_means_of_a_step():
    recording = Recording(Store(profiles.profiled_run().path))
    assert cells(operators.by_name(recording))["aten::addmm"] == {
        "Operator": "aten::addmm",
        "Share": "70%",
        "Host": "14 ms",
        "Allocates": "4 kB",
        "Calls": "2",
        "Mostly in": "Net.fc",
    }
    modules = cells(operators.by_module(recording))
    assert list(modules) == ["Net.fc", "(no layer: optimizer)"]
    assert (modules["Net.fc"]["Forward"], modules["Net.fc"]["Backward"]) == ("6 ms", "9 ms")
    assert cells(operators.by_shapes(recording))["aten::addmm"]["Inputs"] == "32×8, 8"
    assert operators.kernels(recording) is None


def test_with_a_device_operators_are_ranked_by_its_time():
    recording = recorded(
        span("operator", "aten::view", self_ms=9.0, device_ms=0.0),
        span("operator", "aten::mm", self_ms=0.1, device_ms=4.0),
        span("kernel", "sgemm", duration_ms=4.0, lane="device 0 stream 7", module="Net.fc"),
    )
    assert [(name, row["Share"]) for name, row in cells(operators.by_name(recording)).items()] == [
        ("aten::mm", "100%"),
        ("aten::view", "0.0%"),
    ]
    assert cells(operators.kernels(recording))["sgemm"]["Device"] == "4 ms"
    assert "9.1 ms on the host and 4 ms on the device" in operators.summary(recording)


def test_the_rank_that_the_others_wait_for_comes_first_and_the_loader_tells_its_time_off_the_cpu():
    recording = Recording(Store(profiles.profiled_run().path))
    assert [(w, row["Waited"]) for w, row in cells(collectives.by_worker(recording)).items()] == [
        ("rank0", "0 ms"),
        ("rank1", "30 ms"),
    ]
    reduce = cells(collectives.by_call(recording))["all_reduce"]
    assert (reduce["Size"], reduce["Overlap"], reduce["Calls"]) == ("2 MB", "25%", "2")
    times = cells(loader.times(recording))
    assert list(times) == ["worker start-up", "fetch", "collation", "queue wait"]
    assert (times["fetch"]["On the CPU"], times["collation"]["On the CPU"]) == ("25%", "-")


def test_no_moment_is_counted_twice_by_the_background_samples_or_by_windows_that_overlap():
    samples = stacks.read_samples(
        recorded(
            stack("imports", "train.py:1", 900.0, 0, "start", window=0),
            stack("warm", "train.py:2", 50.0, 0, window=1),
            *(stack("work", "train.py:5", 400.0, number) for number in (1, 2, 3)),
            stack("work", "train.py:5", 390.0, 2, window=1),
            stack("work", "train.py:5", 100.0, 2, window=2),
            stack("decode", "data.py:3", 700.0, 1, window=2, lane="loader 0"),
        )
    )
    assert {view: found.ms for view, found in samples.items()} == {
        "training": 1240,
        "windows": 440,
        "loader": 700,
        "start": 900,
    }


def test_only_the_windows_of_the_request_are_told():
    earlier = [span("operator", "aten::old", self_ms=1.0, window=7), profiles.window("operators", 7, first_step=2)]
    folder = stored_run("run", earlier, profiles.profiled(0.0, request="r1"))
    text = "\n".join(printed(folder, "r1"))
    for expected in ("steps 10 to 11", "aten::addmm", "Net.fc", "augment", "decode", "all_reduce", "python-0.pstats"):
        assert expected in text
    assert "aten::old" not in text and "steps 2 to 3" not in text
    assert "aten::old" in "\n".join(printed(folder))
    assert printed(folder, "r2") == ["No profiling window has closed."]


def test_a_window_without_content_says_why():
    yielded = profiles.window("operators", 0, outcome="yielded", note="the script's own profiler is running")
    assert printed(stored_run("run", [yielded, profiles.window("collectives", 1)])) == [
        "operators · steps 10 to 11 · yielded: the script's own profiler is running",
        "",
        "collectives · steps 10 to 11",
        "No collective was called.",
    ]


@pytest.mark.parametrize("width", [40, 80])
def test_long_and_hostile_names_fit_the_terminal_and_stay_text(width):
    name = "\x1b[2J[bold]層" * 30
    functions = [{"function": name, "where": name, "calls": None, "self_ms": 1.0, "total_ms": 1.0}]
    rows = [*profiles.operators(10, 0.0, name), event("python_profile", 1, name, window=1, functions=functions)]
    lines = describe(Store(stored_run("run", rows, profiles.profiled(0.0)).path), None, width)
    assert all(line.plain.isprintable() and line.cell_len <= width for line in lines[:-1])


def test_a_stray_operator_at_the_edge_of_a_window_is_no_profiled_step():
    rows = [span("operator", "aten::mm", number, self_ms=1.0) for number in (10, 11) for _ in range(50)]
    assert recorded(*rows, span("operator", "aten::empty", 12, self_ms=0.0)).operator_steps == 2
