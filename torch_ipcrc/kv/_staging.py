"""Rows of a tensor as bytes on the host, a piece at a time, from any thread."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# malloc maps new pages for any block of this size.
_FRESH_BYTES = 2**25
_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """One type for every length, since ctypes is slow to make types."""

    owner: Tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which it keeps alive."""
    memory = _Memory.from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")[: tensor.nbytes]


class Staged:
    """Made on the caller's thread, since copies are ordered on the caller's stream.

    A contiguous CPU tensor is used in place. Any other goes through a buffer for each piece, which
    is pinned for a GPU. The copies block, and overlap with other threads' work on other pieces.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        self._row_bytes = tensor.shape[1] * tensor.itemsize
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
        self._bytes = bytes_of(self._tensor) if plain and tensor.data_ptr() else None

    def read(self, start: int, count: int) -> memoryview:
        if self._bytes is not None:
            return self._bytes[start * self._row_bytes : (start + count) * self._row_bytes]
        with self._on_stream():
            return bytes_of(self._buffer(count).copy_(self._tensor[start : start + count]))

    def select(self, places: list[int]) -> memoryview:
        if self._bytes is not None:
            data, size = self._bytes, self._row_bytes
            return memoryview(b"".join([data[p * size : (p + 1) * size] for p in places]))
        with self._on_stream():
            # Not every dtype can be indexed, but every size of element can.
            bits = self._tensor.resolve_neg().view(_INTEGERS[self._tensor.itemsize])
            rows = bits[torch.tensor(places, device=bits.device)].view(self._tensor.dtype)
            return bytes_of(self._buffer(len(places)).copy_(rows))

    @contextlib.contextmanager
    def filling(self, start: int, count: int) -> Iterator[memoryview]:
        if self._bytes is not None:
            if self._tensor.nbytes >= _FRESH_BYTES:
                _populate(
                    self._tensor.data_ptr() + start * self._row_bytes, count * self._row_bytes
                )
            yield self.read(start, count)
            return
        with self._on_stream(), torch.inference_mode(self._tensor.is_inference()):
            buffer = self._buffer(count)
            yield bytes_of(buffer)
            self._tensor[start : start + count].copy_(buffer)

    def _buffer(self, count: int) -> Tensor:
        shape, dtype = (count, self._tensor.shape[1]), self._tensor.dtype
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._stream is not None)

    def _on_stream(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def _populate(address: int, nbytes: int) -> None:
    """Spares a fault for each page, taken with the GIL held. Before Linux 5.14 it does nothing."""
    skew = address % mmap.PAGESIZE
    _madvise(address - skew, nbytes + skew, _MADV_POPULATE_WRITE)
