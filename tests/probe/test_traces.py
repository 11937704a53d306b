"""Made-up traces of a device, which no CPU run gives."""

from types import SimpleNamespace

import pytest

from stepscope.probe.profiling.traces import Event, Trace
from stepscope.probe.profiling.window import MODULE_MARK

STREAM = "device 0 stream 7"
PHASES = [("forward", 0, 2, 5), ("stepscope", 2, 3, 5), ("backward", 3, 6, 5), ("communication", 6, 9, 5)]


def trace(*events):
    return Trace(events, 0.0, 0, SimpleNamespace(number=1, first_step=5, phases=PHASES))


def test_a_kernel_belongs_to_the_operator_that_launched_it_however_late_it_runs():
    rows = trace(
        Event(f"{MODULE_MARK}Net.fc", 0.1, 1.0),
        Event("aten::addmm", 0.2, 0.6, identity=11, sequence=3),
        Event("cudaLaunchKernel", 0.3, 0.4, identity=12, launcher=11),
        Event("sgemm", 4.0, 5.5, stream=STREAM, launcher=11),
        Event("aten::sum", 2.2, 2.3, identity=13),
        Event("reduce", 5.5, 5.6, stream=STREAM, launcher=13),
        Event("autograd::engine::evaluate_function: AddmmBackward0", 3.1, 3.9, thread=9, sequence=3),
        Event("aten::mm", 3.2, 3.3, thread=9, identity=12),
        Event("sgemm_tn", 5.6, 7.0, stream=STREAM, launcher=12),
    ).operators()
    found = {row.name: row for row in rows}
    assert [(row.name, row.module, row.phase) for row in rows if row.kind == "kernel"] == [
        ("sgemm", "Net.fc", "forward"),
        ("sgemm_tn", "Net.fc", "backward"),
    ]
    assert (found["aten::addmm"].self_ms, found["aten::addmm"].device_ms) == pytest.approx((300, 1500))
    assert found["aten::mm"].lane == "thread 9" and "aten::sum" not in found


def test_on_a_device_a_collective_waits_while_no_other_kernel_runs():
    (row,) = trace(
        Event("nccl:all_reduce", 3.5, 3.6, is_label=True, input_bytes=400),
        Event("sgemm", 3.0, 5.0, stream=STREAM),
        Event("ncclDevKernel_AllReduce", 4.0, 8.0, stream="device 0 stream 9"),
    ).collectives()
    assert (row.name, row.time, row.bytes, row.phase) == ("all_reduce", 4.0, 400, "backward")
    assert (row.duration_ms, row.overlap_ms, row.wait_ms) == (4000, 1000, 3000)


def test_on_the_host_a_wait_for_two_collectives_counts_once():
    rows = trace(*(Event("gloo:all_reduce", *times, is_async=True) for times in ((4, 7), (5, 9)))).collectives()
    assert [(row.overlap_ms, row.wait_ms) for row in rows] == [(2000, 1000), (1000, 2000)]


def test_a_back_end_that_labels_nothing_is_seen_by_its_operators():
    assert [row.name for row in trace(Event("c10d::allreduce_", 6.5, 7.0)).collectives()] == ["allreduce"]
