"""The registered windows by number, and the checks on what is put into them."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._errors import IpcError


class Buffers(NamedTuple):
    """All that a window knows of its tensors."""

    dtype: torch.dtype
    device: torch.device
    shapes: list[torch.Size]


registered: dict[int, Buffers] = {}


def buffers_of(window: int, rank: int) -> Buffers:
    if window not in registered:
        raise IpcError(
            "this window has no tensor: it was deregistered, or never registered. Call "
            "tensor_register() on every rank first."
        )
    buffers = registered[window]
    if not 0 <= operator.index(rank) < len(buffers.shapes):
        raise ValueError(
            f"this window has no rank {rank}. Give one from 0 to {len(buffers.shapes) - 1}, "
            "counted within its group."
        )
    return buffers


def check_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, and is {type(tensor).__name__}.")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{name} is not contiguous in memory. Pass its contiguous() or a clone().")


def put(window: int, src: Tensor, rank: int, offset: int = 0) -> None:
    dtype, device, shapes = buffers_of(window, rank)
    check_dense("src", src)
    if src.device != device:
        raise ValueError(f"src is on {src.device}, and the window on {device}. Move it there.")
    if src.dtype != dtype:
        raise TypeError(f"src is of {src.dtype}, and the window of {dtype}. Convert or view it.")
    if not 0 <= operator.index(offset) <= shapes[rank].numel() - src.numel():
        raise ValueError(
            f"a put of {src.numel()} elements at offset {offset} goes past the end or the start of "
            f"rank {rank}'s buffer, which has {shapes[rank].numel()}. Offsets count elements."
        )
    _native.window_put(window, src, rank, offset * dtype.itemsize)


def signal(window: int, rank: int) -> None:
    buffers_of(window, rank)
    _native.window_signal(window, rank)


def wait_signal(window: int, rank: int) -> None:
    buffers_of(window, rank)
    _native.window_wait_signal(window, rank)


def remote_tensor(window: int, rank: int) -> Tensor:
    dtype, device, shapes = buffers_of(window, rank)
    storage = _native.window_storage(window, rank)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shapes[rank], ())
