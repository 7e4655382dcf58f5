"""The public class."""

import errno
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.types import Device

from .._compat import _tensors
from . import _arguments, _chunks, _staging
from ._arguments import Ids
from ._checkpoint import Checkpointed
from ._handle import Handle, refuse_tracing
from ._layout import cut
from ._progress import Progress, Report

# Progress is reported after each so many bytes of a range.
_STEP_BYTES = 2**26
# These are left to torch, whose ops raise: they give views of a tensor, or choose columns.
_OTHER_INDEXES = slice, tuple, type(...), type(None)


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
        _tensors.wrapper_subclass.require()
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
        layout = self._handle.layout
        rows = _arguments.checked_range(layout, dim, start, length)
        _arguments.check_values(layout, values, len(rows))
        counter = Progress(progress, self.path, *values.shape)
        with self._handle.writing(rows) as call:
            if not progress:
                return _staging.write_range(call, rows.start, values)
            for part in cut(range(len(rows)), layout.rows_in(_STEP_BYTES)):
                _staging.write_range(call, rows[part.start], values[part.start : part.stop])
                counter.advance(len(part) * layout.width)

    def narrow(  # type: ignore[override]
        self, dim: int, start: int, length: int, *, device: Device = "cpu"
    ) -> Tensor:
        """Returns a copy of ``length`` rows from row ``start`` on. ``dim`` must be 0."""
        rows = _arguments.checked_range(self._handle.layout, dim, start, length)
        with self._handle.call() as call:
            out = self._empty_rows((len(rows),), device)
            _staging.read_range(call, rows.start, out)
        return out

    def set_weights_and_ids(self, values: Tensor, ids: Tensor | Sequence[int]) -> None:
        """Writes ``values[i]`` to row ``ids[i]``. Of repeated ids the last wins."""
        ids, span = _arguments.ids_to_write(self._handle.layout, _arguments.checked_flat_ids(ids))
        _arguments.check_values(self._handle.layout, values, len(ids))
        with self._handle.writing(span) as call:
            _staging.write_rows(call, ids, values)

    def get_weights_by_ids(self, ids: Tensor | Sequence[int], *, device: Device = "cpu") -> Tensor:
        """Returns a copy of the rows with these ids, in their order."""
        return self._gather(_arguments.checked_flat_ids(ids), device)

    def __getitem__(self, ids: Ids) -> Tensor:  # type: ignore[override]
        """Returns a copy of the rows with these ids, which have any shape, on the ids' device."""
        if isinstance(ids, _OTHER_INDEXES):
            return super().__getitem__(ids)
        device = ids.device if isinstance(ids, Tensor) else "cpu"
        return self._gather(_arguments.checked_ids(ids), device)

    def __setitem__(self, ids: Ids, values: Tensor | float) -> None:  # type: ignore[override]
        """As ``set_weights_and_ids``, for ids of any shape and values that broadcast."""
        if isinstance(ids, _OTHER_INDEXES):
            return super().__setitem__(ids, values)
        layout, ids = self._handle.layout, _arguments.checked_ids(ids)
        values = _arguments.assigned_values(layout, values, *ids.shape)
        self.set_weights_and_ids(values.reshape(-1, layout.width), ids.view(-1))

    def index_add_(  # type: ignore[override]
        self, dim: int, ids: Ids, values: Tensor, alpha: float = 1
    ) -> "KVTensor":
        """Adds ``alpha * values[i]`` to row ``ids[i]``, as often as an id occurs.

        No update is lost between threads or processes. ``dim`` must be 0, and ``values`` has the
        shape of ``self[ids]``.
        """
        layout, ids = self._handle.layout, _arguments.checked_ids(ids)
        _arguments.check_dim(dim)
        _arguments.check_addition(layout, alpha)
        _arguments.check_values(layout, values, *ids.shape)
        ids, span = _arguments.ids_to_write(layout, ids)
        each, places = ids.unique(return_inverse=True)
        values = values.detach().reshape(-1, layout.width).cpu()
        rows = self._empty_rows(each.shape, "cpu")
        with self._handle.writing(span) as call:
            _staging.read_rows(call, each, rows)
            _staging.write_rows(call, each, _added(rows, places, values, alpha))
        return self

    def requires_grad_(self, requires_grad: bool = True) -> "KVTensor":
        if requires_grad:
            raise RuntimeError(
                "a KVTensor can't require a gradient, which would have the table's size. Call "
                "requires_grad_() on the rows that you look up, and give index_add_() their grad."
            )
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The other arguments of an embedding concern only its gradient.
        if func is torch.ops.aten.embedding.default and isinstance(args[0], KVTensor):
            return args[0][args[1]]
        return super().__torch_dispatch__(func, types, args, kwargs)

    def for_checkpoint(
        self,
        start: int = 0,
        length: int | None = None,
        *,
        progress: Report | bool | None = None,
        packed: bool | None = None,
    ) -> Tensor:
        """Returns what a rank that owns these rows puts in its state dict, in place of the table.

        Only they are saved or loaded. ``progress`` is as for ``set_range``. With ``packed``,
        scattered rows are saved with their ids, and only a program that has imported this package
        can load them. By default that is done for tables of 4 GiB or more, where it saves much.
        """
        if not (packed is None or isinstance(packed, bool)):
            raise TypeError(f"packed must be True, False or None, and is {packed!r}.")
        layout = self._handle.layout
        with self._handle.call():
            if length is None:
                length = len(self) - _arguments.checked_range(layout, 0, start, 0).start
            owned = _arguments.checked_range(layout, 0, start, length)
            part: Tensor = Checkpointed._over(self._handle, owned, progress, packed)
            return part

    def flush(self) -> None:
        """Returns once every write that has finished, in any process, is on the disk."""
        self._handle.flush()

    def close(self) -> None:
        """Waits for calls in other threads, and flushes if this process has written."""
        self._handle.close()

    def copy_(self, other: Tensor, non_blocking: bool = False) -> "KVTensor":
        """Writes every row. ``Module.load_state_dict`` calls it on a table that is a buffer."""
        if isinstance(other, KVTensor):
            self._copy_table(other)
        else:
            self.set_range(0, 0, len(self), other)
        return self

    def __enter__(self) -> "KVTensor":
        with self._handle.call():
            return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        stamp = self._handle.stamp()
        return _reopen, (self.path, tuple(self.shape), self.dtype, self.shards, *stamp)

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

    def _copy_table(self, other: "KVTensor") -> None:
        if (other.shape, other.dtype) != (self.shape, self.dtype):
            raise ValueError(f"{other!r} can't be copied to {self!r}: shape and dtype must agree.")
        if other is not self:
            _warn_if_changed(other._handle)
        with other._handle.call() as source:
            if other._handle.folder.identity == self._handle.folder.identity:
                return
            layout, rows = other._handle.layout, range(len(self))
            with self._handle.writing(rows) as call:
                for part in _chunks.plan(source, layout, rows, pack=True)[0]:
                    _staging.replace(call, part, *_chunks.read_stored(source, layout, part))

    def _gather(self, ids: Tensor, device: Device) -> Tensor:
        with self._handle.call() as call:
            out = self._empty_rows(ids.shape, device)
            _staging.read_rows(call, ids, out)
        return out

    def _empty_rows(self, shape: Sequence[int], device: Device) -> Tensor:
        refuse_tracing()
        layout = self._handle.layout
        return torch.empty((*shape, layout.width), dtype=layout.dtype, device=device)


def _added(rows: Tensor, places: Tensor, values: Tensor, alpha: float) -> Tensor:
    """With int64 places, torch wakes its threads even for one row, which hangs a forked child."""
    if alpha == 1 and len(rows) < len(values) and rows.dtype in (torch.float16, torch.bfloat16):
        # As a tensor does. In 16 bits, the sum for a frequent id would soon stop growing.
        return _added(rows.float(), places, values.float(), alpha).to(rows.dtype)
    return rows.index_add_(0, places.int(), values, alpha=alpha)


def _warn_if_changed(handle: Handle) -> None:
    if not (saved := handle.pickled_at) or saved == handle.stamp()[: len(saved)]:
        return
    handle.pickled_at = None
    warnings.warn(
        f"the table in {handle.path} has been written since this state dict was saved, or its "
        "folder has been replaced. It keeps the rows that it has now: torch.save stores only a "
        "table's path. To go back to earlier rows, save them with torch.distributed.checkpoint.",
        stacklevel=4,
    )


def _reopen(
    path: str, shape: Sequence[int], dtype: torch.dtype, shards: int, *stamp: int
) -> KVTensor:
    """Never creates: where the folder is missing, a new table would read as zeros, silently.

    Saved files name this function, so it stays here, and takes the arguments that they have.
    """
    try:
        table = KVTensor(path)
    except FileNotFoundError:
        message = (
            "there is no table here, and pickle and torch.save store only a table's path. Put its "
            "folder back, or save its rows with torch.distributed.checkpoint"
        )
        raise FileNotFoundError(errno.ENOENT, message, path) from None
    _arguments.check_agreement(path, table._handle.layout, shape, dtype, shards)
    table._handle.pickled_at = stamp
    # A pickle for a worker means the living table. What torch.load returns is taken for the saved
    # rows, and may never be copied from, as with load_state_dict(assign=True).
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(None))
    if any(names is vars(torch.serialization) for names in callers):
        _warn_if_changed(table._handle)
    return table


torch.serialization.add_safe_globals([_reopen])
