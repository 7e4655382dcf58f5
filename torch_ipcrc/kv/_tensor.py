"""The public class."""

import os
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.types import Device

from . import _arguments
from ._checkpoint import Checkpointed
from ._handle import Handle
from ._layout import cut
from ._progress import Progress, Report

# Progress is reported after each so many bytes of a range.
_STEP_BYTES = 2**26


class KVTensor(Checkpointed):
    """An embedding table in a folder, for any number of threads and processes at once.

    With a ``shape`` of ``(rows, width)`` it is created if it does not exist, by default as float32
    in 32 shards. Whatever is given for a table that exists must agree with it. Rows that were never
    written read as zeros and take no disk.

    ``torch.distributed.checkpoint`` saves and loads it as it does a tensor. It pickles as its path.
    """

    __module__ = "torch_ipcrc"

    def __new__(
        cls,
        path: str | os.PathLike[str],
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        shards: int | None = None,
    ) -> "KVTensor":
        new = _arguments.requested_layout(shape, dtype, shards)
        if not (folder := os.fsdecode(path)):
            raise ValueError("path must name a folder, and is empty.")
        handle = Handle(os.path.realpath(folder), new)
        _arguments.check_agreement(handle.path, handle.layout, shape, dtype, shards)
        table: KVTensor = cls._over(handle, range(handle.layout.rows), None)
        return table

    @property
    def path(self) -> str:
        return self._handle.path

    @property
    def shards(self) -> int:
        return self._handle.layout.shards

    @property
    def closed(self) -> bool:
        return self._handle.closed

    def set_range(
        self,
        dim: int,
        start: int,
        length: int,
        values: Tensor,
        *,
        progress: Report | bool | None = None,
    ) -> None:
        """Writes ``length`` rows from row ``start`` on. ``dim`` must be 0.

        ``progress`` is a function of the rows done and their total, or True to print them.
        """
        with self._handle.call() as store:
            rows = _arguments.checked_range(store.layout, dim, start, length)
            _arguments.check_values(store.layout, values, len(rows))
            counter = Progress(progress, self.path, *values.shape)
            with store.writing(rows):
                if not progress:
                    store.write_range(rows.start, values)
                    return
                for part in cut(range(len(rows)), store.layout.rows_in(_STEP_BYTES)):
                    store.write_range(rows[part.start], values[part.start : part.stop])
                    counter.advance(len(part) * store.layout.width)

    def narrow(  # type: ignore[override]
        self, dim: int, start: int, length: int, *, device: Device = "cpu"
    ) -> Tensor:
        """Returns a copy of ``length`` rows from row ``start`` on. ``dim`` must be 0."""
        with self._handle.call() as store:
            rows = _arguments.checked_range(store.layout, dim, start, length)
            out = self._empty_rows(len(rows), device)
            store.read_range(rows.start, out)
            return out

    def set_weights_and_ids(self, values: Tensor, ids: Tensor | Sequence[int]) -> None:
        """Writes ``values[i]`` to row ``ids[i]``. Of repeated ids the last wins."""
        with self._handle.call() as store:
            ids, span = _arguments.checked_ids(store.layout, ids)
            _arguments.check_values(store.layout, values, len(ids))
            with store.writing(span):
                store.write_rows(ids, values)

    def get_weights_by_ids(self, ids: Tensor | Sequence[int], *, device: Device = "cpu") -> Tensor:
        """Returns a copy of the rows with these ids, in their order."""
        with self._handle.call() as store:
            ids, _ = _arguments.checked_ids(store.layout, ids)
            out = self._empty_rows(len(ids), device)
            store.read_rows(ids, out)
            return out

    def for_checkpoint(
        self, start: int = 0, length: int | None = None, *, progress: Report | bool | None = None
    ) -> Tensor:
        """Returns what a rank that owns these rows puts in its state dict, in place of the table.

        Only they are saved or loaded. ``progress`` is as for ``set_range``.
        """
        with self._handle.call() as store:
            if length is None:
                length = len(self) - _arguments.checked_range(store.layout, 0, start, 0).start
            owned = _arguments.checked_range(store.layout, 0, start, length)
            part: Tensor = Checkpointed._over(self._handle, owned, progress)
            return part

    def flush(self) -> None:
        """Returns once every write that has finished, in any process, is on the disk."""
        with self._handle.call() as store:
            store.flush()

    def close(self) -> None:
        """Waits for calls in other threads, and flushes if this process has written."""
        self._handle.close()

    def copy_(self, other: Tensor, non_blocking: bool = False) -> "KVTensor":
        """Writes every row. ``Module.load_state_dict`` calls it on a table that is a buffer."""
        if other is not self:
            self.set_range(0, 0, len(self), other)
        return self

    def __enter__(self) -> "KVTensor":
        with self._handle.call():
            return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        with self._handle.call():
            return _reopen, (self.path, tuple(self.shape), self.dtype, self.shards)

    def __deepcopy__(self, memo: object) -> "KVTensor":
        raise TypeError(
            "a KVTensor can't be deep-copied, since the copy would write to the same rows. Copy "
            "its folder, or use copy.copy() to open the same one again."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"KVTensor({self.path!r}, shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"shards={self.shards})"
        )

    def _empty_rows(self, count: int, device: Device) -> Tensor:
        return torch.empty((count, self.shape[1]), dtype=self.dtype, device=device)


def _reopen(path: str, shape: Sequence[int], dtype: torch.dtype, shards: int) -> KVTensor:
    """Never creates: where the folder is missing, a new table would read as zeros, silently."""
    table = KVTensor(path)
    _arguments.check_agreement(path, table._handle.layout, shape, dtype, shards)
    return table
