"""A chunk of a checkpoint that holds only its written rows, with their ids.

A sparse tensor can't serve: the reader narrows each chunk, and copies it into a dense tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._staging import as_integers
from ._stand_in import StandIn


class PackedRows(StandIn):
    """Row ``ids[i]`` is ``rows[i]``, and all others are zeros."""

    ids: Tensor
    rows: Tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{len(self.ids)} packed rows of {len(self)}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return packed_rows, (len(self), self.ids, self.rows)

    def narrow(self, dim: int, start: int, length: int) -> PackedRows:  # type: ignore[override]
        if dim == 1:
            return packed_rows(len(self), self.ids, self.rows.narrow(1, start, length))
        kept = (self.ids >= start) & (self.ids < start + length)
        return packed_rows(
            length, self.ids[kept] - start, as_integers(self.rows)[kept].view(self.dtype)
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.ops.aten.copy_.default or isinstance(args[0], StandIn):
            return super().__torch_dispatch__(func, types, args, kwargs)
        target, source = args[:2]
        rows = source.rows.to(target.device, target.dtype)
        as_integers(target).zero_()[source.ids] = as_integers(rows)
        return target


def packed_rows(length: int, ids: Tensor, rows: Tensor) -> PackedRows:
    """Checkpoints name this function, so its name and its arguments never change."""
    is_sound = rows.dim() == 2 and ids.dtype == torch.int64 and ids.shape == rows.shape[:1]
    if not is_sound or ((ids < 0) | (ids >= length)).any():
        raise ValueError("a chunk of this checkpoint is damaged: its ids don't fit its rows.")
    packed = PackedRows._of((length, rows.shape[1]), rows.dtype)
    packed.ids, packed.rows = ids, rows
    return packed


packed_rows.__module__ = "torch_ipcrc.kv"
torch.serialization.add_safe_globals([packed_rows])
