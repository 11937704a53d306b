"""However a journal is cut or corrupted, the reader gives no wrong value, and says what it skipped."""

import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import rows

import stepscope
from stepscope.format import histogram, journal
from stepscope.store.reader import Store
from stepscope.store.seal import seal

FLUSHES = [
    [
        *(rows.step(n, n + 0.25) for n in range(3 * flush, 3 * flush + 3)),
        rows.stat(flush, norm=flush + 0.5, histogram=np.full(histogram.BINS, flush + 1, np.uint16)),
    ]
    for flush in range(4)
]
SIZES = [len(journal.encode_frame("main", 0, rows.by_table(flush))) for flush in (*FLUSHES, [])]
ENDS = np.cumsum(SIZES).tolist()
BYTES = ENDS[-1]


def read_back(store):
    steps, stats = store.arrow("steps").to_pydict(), store.arrow("stats").to_pydict()
    assert steps["loss"] == [n + 0.25 for n in steps["step"]]
    assert stats["norm"] == [n + 0.5 for n in stats["step"]]
    assert stats["histogram"] == [[n + 1] * histogram.BINS for n in stats["step"]]
    assert steps["step"] == [3 * flush + n for flush in stats["step"] for n in range(3)]
    return stats["step"]


def intact_flushes(touched, cut):
    return [
        n for n in range(len(FLUSHES)) if ENDS[n] <= cut and not any(ENDS[n] - SIZES[n] <= p < ENDS[n] for p in touched)
    ]


@settings(max_examples=max(200, settings().max_examples))
@given(
    cut=st.just(BYTES) | st.sampled_from(ENDS) | st.integers(0, BYTES),
    flips=st.dictionaries(st.integers(0, BYTES - 1), st.integers(1, 255), max_size=4),
    sealed=st.booleans(),
)
def test_cut_and_corrupted_anywhere(cut, flips, sealed):
    with tempfile.TemporaryDirectory() as path:
        folder = rows.stored_run(path, *FLUSHES)
        (file,) = folder.live.iterdir()
        content = bytearray(file.read_bytes())
        for place, mask in flips.items():
            content[place] ^= mask
        file.write_bytes(content[:cut])
        if sealed:
            seal(folder)

        store = Store(path)
        assert read_back(store) == intact_flushes(flips, cut)
        assert bool(store.skipped()) == (cut < BYTES or bool(flips))


@given(place=st.integers(0, BYTES), removed=st.integers(0, 300), inserted=st.binary(max_size=40))
def test_bytes_lost_or_inserted_anywhere(place, removed, inserted):
    with tempfile.TemporaryDirectory() as path:
        (file,) = rows.stored_run(path, *FLUSHES).live.iterdir()
        content = file.read_bytes()
        changed = content[:place] + inserted + content[place + removed :]
        file.write_bytes(changed)

        store = Store(path)
        assert len(read_back(store)) >= len(FLUSHES) - 2
        assert bool(store.skipped()) == (changed != content)


def test_every_single_byte_is_covered_by_the_checksum():
    content = b"".join(journal.encode_frame("main", 0, rows.by_table(flush)) for flush in FLUSHES[:2])
    for place in range(SIZES[0]):
        found = journal.scan(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        assert [frame.tables["steps"]["step"] for frame in found.frames] == [[3, 4, 5]]
        assert found.damaged == [(0, SIZES[0])]


def test_damage_is_warned_of_and_the_journal_is_kept():
    folder = rows.stored_run("run", *FLUSHES)
    (file,) = folder.live.iterdir()
    file.write_bytes(b"junk" + file.read_bytes()[4:])
    seal(folder)
    with pytest.warns(UserWarning, match="skipped damaged bytes 0 to"):
        assert len(stepscope.open("run").steps()) == 9
    assert file.with_suffix(".damaged").exists()


@pytest.mark.parametrize(
    "spoil", [lambda content: content[:-20], lambda content: content[:30] + b"x" * 9 + content[39:]]
)
def test_a_damaged_parquet_file_is_skipped_by_name(spoil):
    folder = rows.stored_run("run", *FLUSHES)
    rows.add_worker(folder, "other", rows.steps([7.0]))
    seal(folder)
    file = folder.tables / "steps/main.0.000000.parquet"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.warns(UserWarning, match="tables/steps/main.0.000000.parquet is unreadable"):
        assert stepscope.open("run").steps()["loss"].tolist() == [7.0]
