"""The handlers that a PyTorch inference script may leave out. Each imports torch only once it is needed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepscope.compat.sagemaker import payloads
from stepscope.compat.sagemaker.handlers import Unsupported

_ENCODERS: dict[str, Callable[[Any], bytes | str]] = {
    payloads.JSON: payloads.to_json,
    payloads.NPY: payloads.to_npy,
    payloads.CSV: payloads.to_csv,
}


def gpu_of(worker: int) -> int | None:
    """Workers take the GPUs in turn. A script that has not imported torch is not made to."""
    torch = sys.modules.get("torch")
    return worker % torch.cuda.device_count() if torch is not None and torch.cuda.is_available() else None


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def model_fn(model_dir: str) -> Any:
    files = sorted(file.name for file in Path(model_dir).iterdir() if file.suffix in (".pt", ".pth") and file.is_file())
    way_out = "Give an entry_point that defines model_fn(model_dir)."
    if "model.pt" not in files and len(files) != 1:
        found = ", ".join(files) or "none"
        raise ValueError(f"the default model_fn needs model.pt or one .pt or .pth file, and found {found}. {way_out}")
    import torch

    name = "model.pt" if "model.pt" in files else files[0]
    try:
        return torch.jit.load(str(Path(model_dir, name)), map_location=_device())
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"the default model_fn cannot load {name} as TorchScript. {way_out}") from error


def input_fn(body: bytes | str, content_type: str) -> Any:
    if payloads.media_type(content_type) not in _ENCODERS:
        raise Unsupported(415, f"the default input_fn reads {', '.join(_ENCODERS)}, but not {content_type}.")
    array = payloads.decode(body, content_type, "float32")
    import torch

    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False)).to(_device())


def predict_fn(data: Any, model: Any) -> Any:
    import torch

    if isinstance(model, torch.nn.Module):
        model.to(_device()).eval()
    with torch.no_grad():
        return model(data.to(_device()) if isinstance(data, torch.Tensor) else data)


def output_fn(prediction: Any, accept: str) -> tuple[bytes | str, str]:
    for kind in map(payloads.media_type, accept.split(",")):
        if (kind := payloads.JSON if kind == "*/*" else kind) in _ENCODERS:
            return _ENCODERS[kind](_widened(prediction)), kind
    raise Unsupported(406, f"the default output_fn writes {', '.join(_ENCODERS)}, but not {accept}.")


def _widened(value: Any) -> Any:
    """SageMaker's goes by way of a list, so its clients expect 64 bits. That also holds a bfloat16."""
    if isinstance(value, (list, tuple)):
        return [_widened(each) for each in value]
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    array = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return array.astype("int64") if array.dtype.kind in "iu" else array
