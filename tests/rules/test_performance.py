import pytest
from support.planted import dataloader
from support.rows import judge

AT_EPOCH_STARTS = [500.0 if n % 20 == 0 else 0.1 for n in range(200)]


def test_waiting_for_data_is_told_with_its_share_and_the_gain():
    (finding,) = judge(dataloader()).findings
    assert (finding.rule, finding.subject, finding.where) == ("dataloader", "Photos", "train.py:7")
    assert finding.message == (
        "75% of the training time is spent waiting for data: 30 of 40 ms a step. "
        "With no wait, it would run up to 4.0 times as fast."
    )


@pytest.mark.parametrize(
    ("rows", "fix"),
    [
        (dataloader(), "Raise num_workers from 0: 8 cores"),
        (dataloader(num_workers=8), "already use all 8 cores"),
        (dataloader(AT_EPOCH_STARTS, num_workers=4), "persistent_workers=True"),
        (dataloader(AT_EPOCH_STARTS, num_workers=4, persistent_workers=True), "Raise num_workers from 4"),
    ],
)
def test_the_fix_fits_the_loader(rows, fix):
    (finding,) = judge(rows).findings
    assert fix in finding.fix


@pytest.mark.parametrize(
    "rows",
    [
        dataloader(work_ms=50.0),
        dataloader([2.0] * 1000, work_ms=0.5),
        dataloader([9000.0, *[0.1] * 50, 9000.0, *[0.1] * 50]),
        dataloader([30.0] * 25),
    ],
    ids=["a small share", "too short for workers", "the start and one pause", "under a second in all"],
)
def test_near_misses_are_clear(rows):
    assert judge(rows).rules["dataloader"] == "clear"


@pytest.mark.parametrize(
    ("rows", "reason"),
    [(dataloader()[1:], "no DataLoader fed the training"), (dataloader([500.0] * 20), "it needs 20 steps")],
)
def test_too_little_is_no_data(rows, reason):
    diagnosis = judge(rows)
    assert (diagnosis.rules["dataloader"], diagnosis.reasons["dataloader"]) == ("no_data", reason)
