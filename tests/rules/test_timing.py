import pytest
from support import planted
from support.planted import IN_BARRIER, rank_steps, seen, stalled_training, step_outlier, timed_step
from support.rows import evaluation, event, fired, judge, stack, step, tables

from stepscope.format.rows import SystemRow

GRADIENTS = {"collective": "all_reduce of the gradients", "where": "train.py:15"}


def of_ranks(*ranks, **settings):
    return judge(*(tables(rows, f"rank{number}") for number, rows in enumerate(ranks)), **settings)


def test_a_slow_rank_is_named_with_its_phase_its_function_and_the_gain():
    samples = [stack("log_images", "train.py:40") for _ in range(6)]
    waiting = rank_steps(communication=41.0)
    (finding,) = of_ranks(waiting, waiting, [*samples, *rank_steps(other=40.0)], waiting).findings
    assert (finding.rule, finding.severity, finding.evidence["worker"]) == ("load_balancing", "warning", "rank2")
    assert finding.message == (
        "The other ranks wait for rank2, which takes 80 ms a step to their 40 ms. It loses most in the rest of the "
        "loop, mostly in `log_images` at train.py:40. At their pace, the job would run 2.0 times as fast."
    )


def test_half_of_the_ranks_may_be_slow():
    slow, waiting = rank_steps(forward=40.0), rank_steps(communication=41.0)
    assert of_ranks(slow, slow, waiting, waiting).findings[0].evidence["phase"] == "forward"


def test_a_slow_rank_explains_its_wait_for_data():
    loader = planted.dataloader()[0]
    (finding,) = of_ranks([loader, *rank_steps(communication=61.0)], [loader, *rank_steps(data=60.0)]).findings
    assert (finding.rule, [symptom.rule for symptom in finding.symptoms]) == ("load_balancing", ["dataloader"])


def now_and_then(phase, every, ms, offset=0):
    return [timed_step(n, **{"communication": 1.0, phase: 1.0 + ms * (n % every == offset)}) for n in range(200)]


@pytest.mark.parametrize(
    "ranks",
    [
        (rank_steps(communication=30.0), rank_steps(communication=30.0)),
        (rank_steps(other=5.0), rank_steps(communication=6.0)),
        (rank_steps(20, other=40.0), rank_steps(20, communication=41.0)),
        (rank_steps(other=40.0), rank_steps()),
        (now_and_then("other", 50, 3000.0), now_and_then("communication", 50, 3000.0)),
        (rank_steps(), now_and_then("communication", 5, 3000.0)),
    ],
    ids=["a slow network", "a small gap", "under two seconds", "nobody waits", "checkpoints", "one rank evaluates"],
)
def test_ranks_that_are_balanced_enough_are_clear(ranks):
    assert of_ranks(*ranks).rules["load_balancing"] == "clear"


def test_one_worker_gives_no_verdict_on_balance():
    assert judge(rank_steps()).rules["load_balancing"] == "no_data"


def test_pauses_are_told_with_their_cause_and_the_gain():
    (finding,) = judge(step_outlier()).findings
    assert (finding.severity, finding.step) == ("warning", 14)
    assert finding.message == (
        "20 pauses of about 400 ms take 40% of the training time, mostly in Python's garbage collection. Without "
        "them, it would run 1.7 times as fast."
    )
    (finding,) = judge(step_outlier(cause="upload")).findings
    assert (finding.severity, finding.where) == ("warning", "train.py:52")
    assert "mostly in `upload` at train.py:52" in finding.message


@pytest.mark.parametrize(
    "rows",
    [step_outlier(cause=None), step_outlier(cause="forward", phase="forward"), step_outlier(pause_ms=150.0)],
    ids=["no known cause", "inside the model, as under another program's load", "a small share"],
)
def test_other_pauses_are_a_note(rows):
    assert fired(rows) == [("step_outlier", "info")]


@pytest.mark.parametrize(
    "rows",
    [
        step_outlier(every=50),
        step_outlier(cause=None, phase="forward", samples=400),
        step_outlier(cause=None, phase="communication"),
        step_outlier(profiled=True),
        [*(row for n in range(14, 300, 15) for row in evaluation(n, [1.0])), *step_outlier(cause="save")],
    ],
    ids=["few", "larger batches", "another rank's", "a profiler's", "after evaluation"],
)
def test_what_is_no_pause_is_clear(rows):
    assert judge(rows).rules["step_outlier"] == "clear"


@pytest.mark.parametrize(
    ("groups", "worker", "where", "story"),
    [
        (
            (),
            "rank0",
            "train.py:9",
            "rank1 waits in barrier at train.py:20 for rank0, which is in `save` at train.py:9.",
        ),
        (
            (seen("rank0", step=8, **GRADIENTS), {"workers": ["rank1"], "state": "ended"}),
            "rank1",
            "train.py:15",
            "rank0 waits in the all_reduce of the gradients at train.py:15 for rank1, which has ended.",
        ),
        (
            (seen("rank0", step=8, **GRADIENTS), seen("rank1", step=7, inner=IN_BARRIER)),
            "rank1",
            "train.py:20",
            "which is in another collective: barrier at train.py:20. rank1 has made 7 steps, and rank0 8.",
        ),
        (
            (
                seen("rank0", inner=IN_BARRIER, calls_here=90),
                seen("rank1", where="a.py:2", collective="x", calls_here=1),
            ),
            "rank1",
            "a.py:2",
            "for rank1, which is in another collective",
        ),
        (
            (seen("rank0", "rank1", "rank2", "rank4", inner=IN_BARRIER), seen("rank3", **GRADIENTS)),
            "rank3",
            "train.py:15",
            "rank0, rank1, rank2 and 1 more wait in barrier",
        ),
        (
            (seen("rank0", inner=IN_BARRIER, calls=5), seen("rank1", inner=IN_BARRIER, calls=6)),
            "rank1",
            "train.py:20",
            "which has called 6 collectives to its 5.",
        ),
        ((seen("rank0", "rank1", inner=IN_BARRIER),), "rank0", "train.py:20", "and no rank is missing."),
        (
            (
                seen("main", phase="data"),
                seen("main/child 7", function="read", where="d.py:4", inner=["_utils/fetch.py"]),
            ),
            "main",
            "d.py:4",
            "The script waits for a loader worker that is in `read` at d.py:4.",
        ),
        ((seen("main", holds_gil=True),), "main", "train.py:20", "The script is at train.py:20 and holds the GIL."),
    ],
)
def test_a_stall_names_whom_the_others_wait_for(groups, worker, where, story):
    (finding,) = judge(stalled_training(*groups)).findings
    assert (finding.severity, finding.evidence["worker"], finding.where) == ("error", worker, where)
    assert finding.message.startswith("No step has ended for 31 s. ") and story in finding.message


def test_a_doubtful_stall_is_a_warning_and_one_that_is_over_a_note():
    assert fired(stalled_training(certain=False)) == [("stalled_training", "warning")]
    assert fired([*stalled_training(), event("stall_over", quiet_seconds=50.0)]) == [("stalled_training", "info")]


def test_a_slow_start_is_reported_while_it_lasts_with_its_place():
    waiting = [SystemRow(0.0, "a"), SystemRow(1300.0, "a")]
    (finding,) = judge([*waiting, event("starting", stacks=[seen("process 5", function="tokenize")])]).findings
    assert (finding.rule, finding.where) == ("max_initialization_time", "train.py:20")
    assert judge(waiting).rules["max_initialization_time"] == "no_data"  # It is no training.
    assert judge(planted.max_initialization_time(19.0)).rules["max_initialization_time"] == "clear"


def test_recompiling_is_told_with_the_guard_that_failed():
    (finding,) = judge(planted.recompilation()).findings
    assert (finding.subject, finding.where, finding.fix[:7]) == ("forward", "net.py:12", "Pad the")
    assert finding.message == (
        "`forward` was compiled 7 more times after the first step, the last time because: tensor 'x' size mismatch at "
        "index 0. Recompiling took 16.0 s. Then the compiler gave up, so new inputs run uncompiled."
    )


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({"times": 20, "gives_up": False}, [("recompilation", "warning")]),
        ({"times": 20, "gives_up": False, "seconds": 0.1}, [("recompilation", "info")]),
        ({"times": 7, "gives_up": False}, []),
        ({"start": -20.0}, []),
    ],
    ids=["a raised limit", "cheap", "a few buckets", "all in the first step"],
)
def test_how_much_recompiling_is_too_much(changes, found):
    assert fired(planted.recompilation(**changes)) == found


def test_a_switch_counts_only_while_it_stays_on():
    assert judge(planted.debug_mode_on()).findings[0].where == "train.py:3"
    assert fired(planted.debug_mode_on(count=10)) == []
    assert fired([*planted.debug_mode_on(), event("switches", 25, on=[])]) == []
    assert fired(planted.debug_mode_on(["profiler"])) == [("debug_mode_on", "info")]


@pytest.mark.parametrize(("emptying", "found"), [(10, [("debug_mode_on", "warning")]), (2, [])])
def test_emptying_the_cache_counts_by_its_share_of_the_time(emptying, found):
    frames = ["train (train.py:12)", "empty_cache (torch/cuda/memory.py:224)"]
    samples = [stack("train", "train.py:12", frames=frames[: 1 + (n < emptying)]) for n in range(30)]
    assert fired([*planted.debug_mode_on([]), *samples, step(30, None)]) == found
