"""Copies of whole tensors, bit for bit."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepscope.format.tensor_file import Block
from stepscope.probe.torch.courier import Courier
from stepscope.probe.torch.tensors import is_plain


def copy_of(tensor: Tensor, courier: Courier) -> tuple[Block, ...]:
    """The values that this process stores, and their indices if they are sparse. Call it inside `Unseen`."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not is_plain(tensor) or tensor.is_mkldnn:
        return ()
    tensor = tensor.detach()
    if tensor.layout is torch.strided:
        return (_block(tensor, courier),)
    sparse = tensor.to_sparse_coo().coalesce()
    return _block(sparse.values(), courier), _block(sparse.indices(), courier)


def _block(tensor: Tensor, courier: Courier) -> Block:
    tensor = tensor.resolve_conj().resolve_neg()
    if courier.is_direct(tensor):
        copy = tensor.clone(memory_format=torch.contiguous_format)
    else:
        copy = courier.snapshot(tensor.contiguous())
    return Block(str(tensor.dtype)[6:], tensor.shape, bytes_of(copy))


def bytes_of(copy: Tensor) -> NDArray[np.uint8]:
    """The bytes of a host tensor that is our own."""
    copy = copy.contiguous()
    return copy.as_strided((copy.numel(),), (1,)).view(torch.uint8).numpy()
