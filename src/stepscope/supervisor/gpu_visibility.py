"""Which GPUs a job can use. NVML lists those of the whole machine, and knows nothing of CUDA's variables."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

import pynvml


class Device(NamedTuple):
    """A GPU, or an instance of one that is split by MIG. Power, heat and clocks are those of the whole `card`."""

    number: int  # As nvidia-smi shows it.
    uuid: str
    name: str
    handle: Any
    card: Any
    alias: str = ""  # What drivers before 470 call an instance.


class _Card(NamedTuple):
    bus: str
    whole: Device
    instances: list[Device]

    @property
    def device(self) -> Device:
        """A container that was given one instance may not ask about the whole card."""
        return self.instances[0] if len(self.instances) == 1 else self.whole


def visible_devices() -> list[Device]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: in its order, and up to its first bad entry."""
    cards = _cards()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return [card.device for card in cards]
    # By default CUDA puts the fastest card first, by a heuristic that NVML does not have.
    order_known = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({c.whole.name for c in cards}) == 1
    visible = {}
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal() and int(entry) < len(cards):
            matches = [card.device for card in ([cards[int(entry)]] if order_known else cards)]
        else:
            matches = [card.device for card in cards if card.whole.uuid.startswith(entry)]
            matches += [
                part for c in cards for part in c.instances if part.uuid.startswith(entry) or part.alias == entry
            ]
            if len(entry) <= len("GPU-") or len(matches) != 1:
                break
        visible.update({device.uuid: device for device in matches})
    return list(visible.values())


def _cards() -> list[_Card]:
    """Those that we may open, which are the ones that CUDA numbers, in the order of the bus."""
    cards = []
    for number in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # One that is lost, or another job's.
            handle, bus = pynvml.nvmlDeviceGetHandleByIndex(number), ""
            whole = Device(number, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), handle, handle)
            with contextlib.suppress(pynvml.NVMLError):
                bus = pynvml.nvmlDeviceGetPciInfo(handle).busId
            cards.append(_Card(bus, whole, _instances(whole)))
    return sorted(cards, key=lambda card: card.bus) if all(card.bus for card in cards) else cards


def _instances(whole: Device) -> list[Device]:
    found = []
    with contextlib.suppress(pynvml.NVMLError):  # Most cards cannot be split.
        for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(whole.card)):
            with contextlib.suppress(pynvml.NVMLError):  # Places can be empty.
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(whole.card, place)
                ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
                uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
                found.append(
                    Device(whole.number, uuid, name, handle, whole.card, f"MIG-{whole.uuid}/{ids[0]}/{ids[1]}")
                )
    return found
