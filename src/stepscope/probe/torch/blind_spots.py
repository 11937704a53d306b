"""Set-ups that hide part of the training from the probe. Each is declared, so that no run is silently empty."""

from __future__ import annotations

from torch import nn

from stepscope.probe.recorder import Recorder
from stepscope.probe.torch.tensors import DEVICES

_OWN_STEP = "it keeps gradients and updates to itself, so their statistics are missing or of its flat buffers"
_BY_PACKAGE = {
    "deepspeed": ("gradients and updates under DeepSpeed", _OWN_STEP),
    "colossalai": ("gradients and updates under Colossal-AI", _OWN_STEP),
    "megatron": ("gradients and updates under Megatron", _OWN_STEP),
    "fairscale": ("gradients and updates under FairScale", _OWN_STEP),
    "torch.distributed.fsdp.fully_sharded_data_parallel": (
        "single parameters under FSDP 1",
        "it flattens them, so statistics are of each rank's flat shards. `fully_shard` is seen in full",
    ),
}


def declare(recorder: Recorder, outermost: nn.Module) -> None:
    homes = {kind.__module__ + "." for module in outermost.modules() for kind in type(module).__mro__}
    for package, (topic, why) in _BY_PACKAGE.items():
        if any(home.startswith(package + ".") for home in homes):
            recorder.missed(topic, why)
    for device in {parameter.device.type for parameter in outermost.parameters()} - {*DEVICES, "meta"}:
        recorder.missed(f"tensors on {device} devices", "reading them could force a compilation or a wait")
