"""Moves rows between a tensor and a table. The arguments have been checked.

A contiguous CPU tensor is used in place. Any other goes through a buffer, a piece at a time. For a
GPU the buffer is pinned, and the copies are ordered on the caller's stream.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ._layout import cut
from ._library import Call

# Four stripes, which are written at once.
PIECE_BYTES = 2**23
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def read_range(call: Call, start: int, out: Tensor) -> None:
    if is_plain(out):
        return call.read_range(start, out.shape[0], out.data_ptr())
    for part, buffer in _pieces(out, start, len(out)):
        call.read_range(start + part.start, len(buffer), buffer.data_ptr())
        out[part].copy_(buffer)


def write_range(call: Call, start: int, values: Tensor) -> None:
    if is_plain(values):
        return call.write_range(start, values.shape[0], values.data_ptr())
    for part, buffer in _pieces(values, start, len(values)):
        buffer.copy_(values.detach()[part])
        call.write_range(start + part.start, len(buffer), buffer.data_ptr())


def read_rows(call: Call, ids: Tensor, out: Tensor) -> None:
    """``out`` is contiguous, and has the shape of ``ids`` and then the width."""
    if is_plain(out):
        return call.read_rows(ids.data_ptr(), ids.numel(), out.data_ptr())
    ids, out = ids.view(-1), out.view(-1, out.shape[-1])
    for part, buffer in _pieces(out, 0, len(ids)):
        call.read_rows(ids[part].data_ptr(), len(buffer), buffer.data_ptr())
        out[part].copy_(buffer)


def write_rows(call: Call, ids: Tensor, values: Tensor) -> None:
    if is_plain(values):
        return call.write_rows(ids.data_ptr(), ids.numel(), values.data_ptr())
    # Only the last of repeated ids may be written, whichever pieces they are in.
    ids, places = ids.sort(stable=True)
    is_last = ids != ids.roll(-1)
    is_last[-1:] = True
    ids, places, bits = ids[is_last], places[is_last], as_integers(values.detach().resolve_neg())
    for part, buffer in _pieces(bits, 0, len(ids)):
        buffer.copy_(bits[places[part]])
        call.write_rows(ids[part].data_ptr(), len(buffer), buffer.data_ptr())


def replace(call: Call, rows: range, ids: Tensor, values: Tensor) -> None:
    """Writes these ids, and erases the rest of ``rows``. The values are few, and on the CPU."""
    values = values.resolve_neg().contiguous()
    call.replace(rows.start, len(rows), ids.data_ptr(), len(ids), values.data_ptr())


def erase(call: Call, rows: range) -> None:
    call.replace(rows.start, len(rows), 0, 0, 0)


def as_integers(tensor: Tensor) -> Tensor:
    """Not every dtype can be indexed, but every size of element can."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements are the bytes at its address. A tensor of zeros may have no address."""
    return (
        tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() > 0
    )


def _pieces(like: Tensor, start: int, count: int) -> Iterator[tuple[slice, Tensor]]:
    """Cuts ``count`` rows where a table's blocks would end, if the first went to row ``start``."""
    width = like.shape[1]
    step = 1 << (max(PIECE_BYTES // (width * like.itemsize), 1).bit_length() - 1)
    shape = min(step, count), width
    buffer = torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
    for rows in cut(range(start, start + count), step):
        yield slice(rows.start - start, rows.stop - start), buffer[: len(rows)]
