"""The real and fake kernels of the ops that share tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _memory, _native
from .._compat import _inductor
from . import _tickets
from ._structure import device_at

# A ticket that is a tensor always has this size, so that a graph's shapes don't depend on it.
TICKET_BYTES = 1024


def share(tensor: Tensor, readers: int = 1, ttl: float | None = None) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("ipcrc::share takes a dense tensor. Use torch_ipcrc.share() for others.")
    data = _tickets.send(tensor.detach(), readers, ttl, least_size=TICKET_BYTES)
    if len(data) > TICKET_BYTES:
        _tickets.Ticket(data).revoke()
        raise ValueError(
            f"a tensor of {tensor.dim()} dimensions does not fit in the ticket of ipcrc::share. "
            "Flatten it, or use torch_ipcrc.share()."
        )
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def fake_share(tensor: Tensor, readers: int = 1, ttl: float | None = None) -> Tensor:
    _inductor.prepare(tensor)
    return tensor.new_empty(TICKET_BYTES, dtype=torch.uint8, device="cpu")


def receive(
    ticket: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    stride: Sequence[int] | None = None,
    timeout: float = _tickets.PEER_TIMEOUT,
) -> Tensor:
    if ticket.dtype != torch.uint8 or ticket.dim() != 1:
        raise TypeError("ipcrc::receive takes the ticket's bytes as a 1-D uint8 tensor.")
    data = bytes(ticket.tolist())
    wanted = _like(size, dtype, "meta", stride)
    # Before the open, so that a mistake spends no read.
    _check_promise(data, wanted, device)

    def as_promised(tensor: Tensor) -> Tensor:
        # A compiler takes an op's result to start at the start of its storage.
        storage = tensor.untyped_storage()
        if tensor.storage_offset() != 0 and tensor.numel() > 0:
            storage = storage[tensor.storage_offset() * dtype.itemsize :]
        result = torch.empty(0, dtype=dtype, device=tensor.device)
        return result.set_(storage, 0, size, wanted.stride())

    return _tickets.receive_as(data, timeout, as_promised)  # type: ignore[no-any-return]


def _check_promise(data: bytes, wanted: Tensor, device: torch.device) -> None:
    described = _native.describe_ticket(data)
    if described is None:
        raise ValueError("this ticket is not for one plain tensor. Use torch_ipcrc.receive().")
    size, stride, dtype, index = described
    kind = device_at(index).type
    # The stride of a dimension with one element means nothing.
    same_strides = wanted.numel() == 0 or all(
        length == 1 or ours == theirs
        for length, ours, theirs in zip(size, wanted.stride(), stride, strict=False)
    )
    promised = [*wanted.shape], wanted.dtype, device.type
    if not same_strides or (size, dtype, kind) != promised:
        raise ValueError(
            f"this ticket is for size={size}, dtype={dtype}, device={kind!r}, stride={stride}. "
            "Pass those to ipcrc::receive."
        )


def _like(
    size: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    stride: Sequence[int] | None,
) -> Tensor:
    if stride is None:
        return torch.empty(size, dtype=dtype, device=device)
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def fake_receive(
    ticket: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    stride: Sequence[int] | None = None,
    timeout: float = _tickets.PEER_TIMEOUT,
) -> Tensor:
    tensor = _like(size, dtype, device, stride)
    _inductor.prepare(tensor)
    return tensor


def ref_count(tensor: Tensor) -> Tensor:
    return torch.tensor(_memory.ref_count(tensor), device="cpu")


def fake_ref_count(tensor: Tensor) -> Tensor:
    _inductor.prepare()
    return tensor.new_empty((), dtype=torch.int64, device="cpu")
