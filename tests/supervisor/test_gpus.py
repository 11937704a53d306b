"""GPU figures, from a made-up driver. The test marked `gpu` needs a real one."""

import json
import math
import os
from types import SimpleNamespace

import pynvml
import pytest
from support import commands, rows
from support.commands import write

from stepscope.format.layout import RunFolder
from stepscope.probe.faults import Faults
from stepscope.supervisor import kernel
from stepscope.supervisor.gpus import Gpus
from stepscope.supervisor.system import System

UUIDS = {0: "GPU-aaaa1111", 1: "GPU-aaaa2222", 2: "GPU-bbbb3333", 20: "MIG-cccc", 22: "MIG-dddd"}
JOB, STRANGER = 4001, 4002


def fail(code):
    raise pynvml.NVMLError(code)


def memory(handle, version=None):
    return SimpleNamespace(used=100 + handle + (0 if version else 50), total=1050, reserved=50)


def processes(*sizes):
    return lambda handle: [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in sizes]


DRIVER = {
    "GetCount": lambda: 3,
    "GetHandleByIndex": lambda index: index,
    "GetUUID": UUIDS.__getitem__,
    "GetName": lambda handle: "Card",
    "GetPciInfo": lambda handle: SimpleNamespace(busId=f"00000000:0{handle}:00.0"),
    "GetMaxMigDeviceCount": lambda handle: 0,
    "GetUtilizationRates": lambda handle: SimpleNamespace(gpu=10 + handle),
    "GetMemoryInfo": memory,
    "GetComputeRunningProcesses_v3": processes((JOB, 60), (STRANGER, 30)),
    "GetComputeRunningProcesses_v2": processes((JOB, 61)),
    "GetPowerUsage": lambda handle: 250_500 + 1000 * handle,
    "GetEnforcedPowerLimit": lambda handle: 300_000,
    "GetTemperatureV": lambda handle, sensor: 70,
    "GetTemperature": lambda handle, sensor: 71,
    "GetClockInfo": lambda handle, clock: 1500,
    "GetMaxClockInfo": lambda handle, clock: 2000,
    "GetCurrentClocksEventReasons": lambda handle: 0,
    "GetCurrentClocksThrottleReasons": lambda handle: 0x4,
}
FIGURES = list(DRIVER)[6:]


@pytest.fixture
def driver(monkeypatch):
    """Three cards. Calling it replaces some of the driver's functions."""

    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvmlDevice{name}", function, raising=False)

    answer(**DRIVER)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return answer


@pytest.fixture
def seen_with(driver, monkeypatch):
    def read(setting):
        if setting is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        return Gpus().read([JOB])

    return read


def refusing(code, *names, only=None):
    def refusal(answer):
        return lambda handle, *rest, **named: fail(code) if only in (None, handle) else answer(handle, *rest, **named)

    return {name: refusal(DRIVER[name]) for name in names}


def test_figures_are_in_bytes_watts_and_percent_without_the_drivers_reserve(seen_with):
    assert seen_with("1") == {
        "gpu_index": [1], "gpu_uuid": ["GPU-aaaa2222"], "gpu_percent": [11], "gpu_memory_used_bytes": [101],
        "gpu_memory_total_bytes": [1000], "gpu_job_memory_bytes": [60], "gpu_power_watts": [251.5],
        "gpu_power_limit_watts": [300], "gpu_temperature_celsius": [70], "gpu_clock_percent": [75],
        "gpu_throttle_reasons": [""],
    }  # fmt: skip


@pytest.mark.parametrize(
    ("setting", "visible"),
    [
        (None, [0, 1, 2]),
        ("2,0", [2, 0]),
        ("1, 2", [1, 2]),
        ("GPU-bbbb3333,GPU-aaaa1111", [2, 0]),
        ("GPU-b", [2]),
        ("1,-1,2", [1]),
        ("0,7", [0]),
    ],
)
def test_only_the_jobs_gpus_are_read_in_the_jobs_order(setting, visible, seen_with):
    row = seen_with(setting)
    assert (row["gpu_index"], row["gpu_percent"]) == (visible, [10 + index for index in visible])
    assert (Gpus().names, Gpus().absence) == (dict.fromkeys(visible, "Card"), None)


@pytest.mark.parametrize("setting", ["", "-1", "GPU-aaaa", "NoDevFiles", "MIG-cccc"])
def test_a_setting_that_names_no_gpu_hides_them_all(setting, seen_with):
    assert (seen_with(setting), Gpus().absence) == ({}, "no GPU is visible to the job")


def test_numbers_follow_the_bus_and_not_nvmls_order(driver, seen_with):
    driver(GetPciInfo=lambda handle: SimpleNamespace(busId=f"00000000:0{9 - handle}:00.0"))
    assert seen_with("0")["gpu_index"] == [2]


def test_among_unlike_cards_a_number_may_mean_any_unless_the_order_is_set(driver, seen_with, monkeypatch):
    driver(GetName=lambda handle: f"Model {handle}")
    assert seen_with("1")["gpu_index"] == [0, 1, 2]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert seen_with("1")["gpu_index"] == [1]


@pytest.mark.parametrize(
    ("setting", "instances"), [("MIG-dddd", (20, 22)), ("MIG-GPU-bbbb3333/22/0", (20, 22)), ("2", (22,))]
)
def test_a_mig_instance_has_its_own_memory_its_cards_power_and_no_utilization(setting, instances, driver, seen_with):
    driver(
        GetMaxMigDeviceCount=lambda handle: 7 if handle == 2 else fail(pynvml.NVML_ERROR_NOT_SUPPORTED),
        GetMigDeviceHandleByIndex=lambda _, n: 20 + n if 20 + n in instances else fail(pynvml.NVML_ERROR_NOT_FOUND),
        GetGpuInstanceId=lambda handle: handle,
        GetComputeInstanceId=lambda handle: 0,
        **refusing(pynvml.NVML_ERROR_NOT_SUPPORTED, "GetUtilizationRates"),
    )
    row = seen_with(setting)
    assert (row["gpu_uuid"], row["gpu_memory_used_bytes"], row["gpu_power_watts"]) == (["MIG-dddd"], [122], [252.5])
    assert math.isnan(*row["gpu_percent"])


@pytest.mark.parametrize(
    ("code", "reasons"),
    [
        (pynvml.NVML_ERROR_NOT_SUPPORTED, None),
        (pynvml.NVML_ERROR_NO_PERMISSION, None),
        (pynvml.NVML_ERROR_GPU_IS_LOST, "lost"),
    ],
)
def test_a_figure_that_the_driver_refuses_is_stored_as_unknown_and_not_zero(code, reasons, driver):
    driver(**refusing(code, *FIGURES, only=1))
    sample = System(RunFolder("."), os.getpid(), Faults(RunFolder("."))).sample()
    (row,) = rows.tables([sample]).rows("system")
    assert row.pop("gpu_throttle_reasons") == ["", reasons, ""]
    figures = [row[name] for name in row if name.startswith("gpu_") and name not in ("gpu_index", "gpu_uuid")]
    assert [math.isnan(values[1]) for values in figures] == [True] * 8
    assert row["gpu_percent"][::2] == [10, 12]


def test_an_old_driver_is_asked_by_the_old_names(driver, seen_with):
    missing = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    driver(**refusing(missing, "GetTemperatureV", "GetCurrentClocksEventReasons", "GetComputeRunningProcesses_v3"))
    driver(GetMemoryInfo=lambda handle, version=None: fail(missing) if version else memory(handle))
    row = seen_with("0")
    assert (row["gpu_temperature_celsius"], row["gpu_throttle_reasons"]) == ([71], ["power_cap"])
    assert (row["gpu_memory_used_bytes"], row["gpu_memory_total_bytes"]) == ([150], [1050])
    assert row["gpu_job_memory_bytes"] == [61]


def test_a_driver_that_lacks_a_function_under_every_name_still_gives_the_rest(driver, seen_with):
    names = [name for name in FIGURES if name.startswith(("GetComputeRunningProcesses", "GetTemperature"))]
    driver(**refusing(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, *names))
    row = seen_with("0")
    assert row["gpu_percent"] == [10]
    assert math.isnan(*row["gpu_job_memory_bytes"]) and math.isnan(*row["gpu_temperature_celsius"])


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["GpuIdle", "SyncBoost"], ""),
        (["SwPowerCap", "SwThermalSlowdown"], "power_cap,thermal"),
        (["HwSlowdown", "HwThermalSlowdown"], "hardware_slowdown,thermal"),
        (["HwPowerBrakeSlowdown"], "power_brake"),
    ],
)
def test_throttle_reasons_have_nvidias_bits(names, words, driver, seen_with):
    bits = sum(getattr(pynvml, f"nvmlClocksEventReason{name}") for name in names)
    driver(GetCurrentClocksEventReasons=lambda handle: bits)
    assert seen_with("0")["gpu_throttle_reasons"] == [words]


@pytest.mark.parametrize(
    ("on_host", "listed", "size"),
    [
        (True, [(STRANGER, 30)], 0),
        (True, [(JOB, None)], math.nan),
        (False, [(STRANGER, 30)], math.nan),
        (False, [], math.nan),
        (False, [(JOB, 60)], 60),
    ],
)
def test_the_hosts_pids_leave_a_containers_own_memory_unknown(on_host, listed, size, driver, seen_with, monkeypatch):
    driver(GetComputeRunningProcesses_v3=processes(*listed))
    monkeypatch.setattr(kernel, "has_host_pids", lambda: on_host)
    assert seen_with("0")["gpu_job_memory_bytes"] == pytest.approx([size], nan_ok=True)


def test_without_a_driver_there_are_no_figures_and_a_reason(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    gpus = Gpus()
    assert gpus.read() == {}
    assert "no NVIDIA driver" in gpus.absence


@pytest.mark.parametrize("name", ["GetHandleByIndex", "GetUUID"])
@pytest.mark.parametrize("setting", ["GPU-bbbb3333", "1"])
def test_another_jobs_gpu_that_we_may_not_open_does_not_hide_ours(name, setting, driver, seen_with):
    driver(**refusing(pynvml.NVML_ERROR_NO_PERMISSION, name, only=0))
    assert seen_with(setting)["gpu_percent"] == [12]


def test_sampling_imports_no_framework_and_so_cannot_start_cuda():
    source = """
        import json, os, sys
        from stepscope.supervisor import monitor, system
        system.System(monitor.RunFolder("."), os.getpid(), monitor.Faults(monitor.RunFolder("."))).sample()
        print(json.dumps([name.partition(".")[0] for name in sys.modules]))
    """
    modules = set(json.loads(commands.python(write("sample.py", source)).stdout))
    assert "pynvml" in modules and not modules & {"torch", "cuda", "cupy", "jax", "tensorflow"}


@pytest.mark.gpu
def test_a_real_gpu_gives_its_figures_with_no_context_of_ours():
    import torch

    if not torch.cuda.is_available() or torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    was_initialized = torch.cuda.is_initialized()
    Gpus().read([os.getpid()])
    assert torch.cuda.is_initialized() == was_initialized

    held = torch.ones(1 << 28, device="cuda")
    row = Gpus().read([os.getpid()])
    place = [uuid[4:] for uuid in row["gpu_uuid"]].index(str(torch.cuda.get_device_properties(0).uuid))
    assert held.nbytes <= row["gpu_memory_used_bytes"][place] <= row["gpu_memory_total_bytes"][place]
    assert not row["gpu_job_memory_bytes"][place] < held.nbytes
    assert not row["gpu_power_watts"][place] > 2 * row["gpu_power_limit_watts"][place]
