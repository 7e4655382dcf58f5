"""How ``torch.distributed.checkpoint`` saves and loads a table, with its stock planners.

It asks a tensor for its chunks, and then for each chunk as a tensor: to save it, or to narrow it
and copy into it. Such a chunk must be a view, or a load would fill a copy and leave the table be.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import Tensor

from . import _chunks, _staging
from ._handle import Handle
from ._layout import Layout, cut
from ._library import Call
from ._packed import PackedRows, packed_rows
from ._progress import Progress, Report
from ._stand_in import StandIn

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem


class Checkpointed(StandIn):
    """Has the table's shape, and saves and loads only the rows that this rank owns."""

    _handle: Handle
    _owned: range
    _report: Report | bool | None
    _pack: bool | None
    # Of the save or load that was planned last, by key, or None for a load: the chunks by their
    # first rows, and whether they are packed.
    _plans: dict[str | None, tuple[dict[int, range], bool]]
    _progress: Progress

    @classmethod
    def _over(
        cls, handle: Handle, owned: range, report: Report | bool | None, pack: bool | None = None
    ) -> Any:
        self = cls._of((handle.layout.rows, handle.layout.width), handle.layout.dtype)
        self._handle, self._owned, self._report = handle, owned, report
        self._pack, self._plans = pack, {}
        self._restart_progress()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<rows {self._owned.start} to {self._owned.stop} of {self._handle.path}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        raise TypeError("pickle the table, and call for_checkpoint() where it arrives.")

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        from torch.distributed.checkpoint import metadata, planner

        with self._handle.call() as call:
            chunks, is_packed = _chunks.plan(call, self._handle.layout, self._owned, self._pack)
        # An empty chunk could displace another rank's, which starts at the same row. But a table
        # without any chunk would be missing from the checkpoint.
        if len(self) == 0:
            chunks = [range(0)]
        self._plans[fqn] = {rows.start: rows for rows in chunks}, is_packed
        self._restart_progress()
        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                index=metadata.MetadataIndex(fqn, (rows.start, 0)),
                type=planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(self._describe(rows), properties, self.shape),
            )
            for rows in chunks
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        # One chunk, since a saved chunk is read again for each of ours that it overlaps.
        self._plans = {None: ({self._owned.start: self._owned}, False)}
        self._restart_progress()
        return [self._describe(self._owned)] if self._owned else []

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        chunks, is_packed = self._plans[index.fqn if index.fqn in self._plans else None]
        rows, columns = chunks[index.offset[0]], range(self.shape[1])
        return (PackedChunk if is_packed else Chunk)._over(
            self._handle, rows, columns, self._progress
        )

    def _restart_progress(self) -> None:
        self._progress = Progress(self._report, self._handle.path, len(self._owned), self.shape[1])

    def _describe(self, rows: range) -> ChunkStorageMetadata:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return ChunkStorageMetadata(
            offsets=torch.Size([rows.start, 0]), sizes=torch.Size([len(rows), self.shape[1]])
        )


class Chunk(StandIn):
    """A view of a table, with the methods that a checkpoint's reader and writer call."""

    _handle: Handle
    _rows: range
    _columns: range
    _progress: Progress

    @classmethod
    def _over(cls, handle: Handle, rows: range, columns: range, progress: Progress) -> Chunk:
        self = cls._of((len(rows), len(columns)), handle.layout.dtype)
        self._handle, self._rows, self._columns, self._progress = handle, rows, columns, progress
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<chunk of rows {self._rows.start} to {self._rows.stop} of {self._handle.path}>"

    def narrow(self, dim: int, start: int, length: int) -> Chunk:  # type: ignore[override]
        spans = [self._rows, self._columns]
        spans[dim] = spans[dim][start : start + length]
        return Chunk._over(self._handle, spans[0], spans[1], self._progress)

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.clone()

    def clone(self, **kwargs: Any) -> Tensor:
        # A gap stays a stand-in until it is pickled. The writer clones any tensor that is larger
        # than its storage, which would give a gap its full size.
        rows = self._read() if self._fits_in_memory() else None
        return self if rows is None else rows

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles as an ordinary tensor, so that a checkpoint loads without this package."""
        if (rows := self._read()) is None:
            rows = torch.zeros((), dtype=self.dtype, device="cpu").expand(self.shape)
            self._progress.advance(rows.numel())
        return rows.__reduce_ex__(protocol)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Chunk:
        layout = self._handle.layout
        source, start, width = other.detach(), self._rows.start, layout.width
        with self._handle.writing(self._rows) as call:
            if isinstance(source, PackedRows):
                # Only a table's chunks are packed, and they have all its columns.
                ids, values = source.ids.cpu() + start, source.rows.to("cpu", self.dtype)
                _staging.replace(call, self._rows, ids, values)
                self._progress.advance(source.numel())
                return self
            if len(self._columns) == width and _is_gap(source):
                _staging.erase(call, self._rows)
                self._progress.advance(source.numel())
                return self
            for part in cut(range(len(self._rows)), layout.rows_in(_chunks.CHUNK_BYTES)):
                values = source[part.start : part.stop].to("cpu", self.dtype)
                if len(self._columns) < width:
                    rows = _read(call, layout, start + part.start, len(part))
                    rows[:, self._columns.start : self._columns.stop] = values
                    values = rows
                _restore(call, layout, start + part.start, values)
                self._progress.advance(len(part) * len(self._columns))
        return self

    def _fits_in_memory(self) -> bool:
        return len(self._rows) <= self._handle.layout.rows_in(_chunks.CHUNK_BYTES)

    def _read(self) -> Tensor | None:
        """None for a gap: rows that were never written."""
        with self._handle.call() as call:
            if not call.stored_runs(self._rows.start, len(self._rows), len(self._rows)):
                return None
            if not self._fits_in_memory():
                raise RuntimeError(
                    f"rows between {self._rows.start} and {self._rows.stop} of the table in "
                    f"{self._handle.path} got their first values while it was being saved. Save "
                    "again, once every rank and thread has finished writing."
                )
            rows = _read(call, self._handle.layout, self._rows.start, len(self._rows))
        self._progress.advance(self.numel())
        return rows[:, self._columns.start : self._columns.stop]


class PackedChunk(Chunk):
    """A view that is saved as the ids and the values of its stored rows, unless all are stored."""

    def clone(self, **kwargs: Any) -> Tensor:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        layout, rows = self._handle.layout, self._rows
        with self._handle.call() as call:
            ids, values = _chunks.read_stored(call, layout, rows)
        self._progress.advance(self.numel())
        saved = (
            values if len(ids) == len(rows) else packed_rows(len(rows), ids - rows.start, values)
        )
        return saved.__reduce_ex__(protocol)


def _read(call: Call, layout: Layout, start: int, length: int) -> Tensor:
    rows = torch.empty((length, layout.width), dtype=layout.dtype, device="cpu")
    _staging.read_range(call, start, rows)
    return rows


def _restore(call: Call, layout: Layout, start: int, values: Tensor) -> None:
    """Rows that were never written were saved as zeros, and should take no disk here either."""
    sample = _is_nonzero(values[:: len(values) // 64 | 1])
    if 2 * int(sample.sum()) > len(sample):
        _staging.write_range(call, start, values)
    else:
        needed = _is_nonzero(values) | _is_nonzero(_read(call, layout, start, len(values)))
        places = needed.nonzero().flatten()
        _staging.write_rows(call, places + start, _bytes(values)[places].view(values.dtype))


def _is_gap(source: Tensor) -> bool:
    return source.stride(0) == 0 and not _is_nonzero(source[:1]).any()


def _is_nonzero(rows: Tensor) -> Tensor:
    """By bits, since -0.0 must come back as it was."""
    return _bytes(rows).amax(dim=1) != 0


def _bytes(rows: Tensor) -> Tensor:
    if rows.stride(1) != 1:
        rows = rows.new_empty(rows.shape).copy_(rows)
    return rows.view(torch.uint8)
