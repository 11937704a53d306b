"""GPU figures, from a made-up driver."""

import math
from types import SimpleNamespace

import pynvml
import pytest

from stepscope.supervisor.gpus import Gpus

UUIDS = ["GPU-aaaa1111", "GPU-aaaa2222", "GPU-bbbb3333"]


@pytest.fixture(autouse=True)
def _three_gpus(monkeypatch):
    driver = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(UUIDS),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": UUIDS.__getitem__,
        "nvmlDeviceGetName": lambda handle: f"Card {handle}",
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=10 + handle),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=100 + handle, total=1000),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def refuse(monkeypatch, name, code, only=None):
    answer = getattr(pynvml, name)

    def refusing(*handle):
        if only is None or handle == (only,):
            raise pynvml.NVMLError(code)
        return answer(*handle)

    monkeypatch.setattr(pynvml, name, refusing)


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
def test_only_the_jobs_gpus_are_read_in_the_jobs_order(setting, visible, monkeypatch):
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    gpus = Gpus()
    assert gpus.read() == {
        "gpu_index": visible,
        "gpu_percent": [10 + index for index in visible],
        "gpu_memory_used_bytes": [100 + index for index in visible],
        "gpu_memory_total_bytes": [1000] * len(visible),
    }
    assert (gpus.names, gpus.absence) == ({index: f"Card {index}" for index in visible}, None)


@pytest.mark.parametrize("setting", ["", "-1", "GPU-aaaa", "NoDevFiles"])
def test_a_setting_that_names_no_gpu_hides_them_all(setting, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    gpus = Gpus()
    assert (gpus.read(), gpus.absence) == ({}, "no GPU is visible to the job")


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION])
def test_a_figure_that_the_driver_refuses_is_unknown_and_not_zero(code, monkeypatch):
    refuse(monkeypatch, "nvmlDeviceGetUtilizationRates", code, only=1)
    refuse(monkeypatch, "nvmlDeviceGetMemoryInfo", code, only=2)
    row = Gpus().read()
    assert row["gpu_percent"] == pytest.approx([10, math.nan, 12], nan_ok=True)
    assert row["gpu_memory_used_bytes"] == pytest.approx([100, 101, math.nan], nan_ok=True)


def test_without_a_driver_there_are_no_figures_and_a_reason(monkeypatch):
    refuse(monkeypatch, "nvmlInit", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    gpus = Gpus()
    assert gpus.read() == {}
    assert "no NVIDIA driver" in gpus.absence


@pytest.mark.parametrize("name", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetUUID"])
@pytest.mark.parametrize("setting", ["GPU-bbbb3333", "1"])
def test_another_jobs_gpu_that_we_may_not_open_does_not_hide_ours(name, setting, monkeypatch):
    refuse(monkeypatch, name, pynvml.NVML_ERROR_NO_PERMISSION, only=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert Gpus().read()["gpu_percent"] == [12]
