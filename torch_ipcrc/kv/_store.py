"""Reads and writes across a table's shards. The arguments have been checked."""

from __future__ import annotations

import contextlib
import errno
import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from . import _blocks
from ._blocks import DENSE, SPARSE
from ._folder import Folder
from ._layout import Layout, cut
from ._locks import Locks
from ._shard import Shard
from ._staging import Staged
from ._threads import for_each

if TYPE_CHECKING:
    from ._blocks import Transaction

# Ids are taken this many at a time, which is too few for torch to wake its threads, and at most
# these bytes of their rows.
_BATCH_IDS, _BATCH_BYTES = 32_000, 2**25
# Blocks that one transaction changes a few rows of, or erases.
_BLOCKS_AT_ONCE = 32


class Store:
    """A process has one for each folder, since LMDB can open a file only once in a process."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.layout = folder, folder.layout
        self.start_afresh()
        # While it is open, no other file can get the number by which the folder is known.
        self.locks.open()

    def start_afresh(self) -> None:
        self.locks = Locks(self.folder)
        self.shards = [Shard(self, self.folder, self.locks, n) for n in range(self.layout.shards)]
        self.has_written = False

    def writing(self, rows: range) -> contextlib.AbstractContextManager[None]:
        """Every write is made inside this. It puts overlapping calls in one order."""
        if not self.folder.writable:
            message = "the table can only be read. Copy it to a folder that you may write to"
            raise PermissionError(errno.EACCES, message, self.folder.path)
        self.has_written = True
        return self.locks.writing(rows) if rows else contextlib.nullcontext()

    def read_range(self, start: int, out: Tensor) -> None:
        staged = Staged(out)
        for part in cut(range(start, start + len(out)), self.layout.stripe_rows):
            with staged.filling(part.start - start, len(part)) as data:
                self._shard_of(part.start).read(_blocks.read_range, part, data)

    def write_range(self, start: int, values: Tensor) -> None:
        """Alone among these it spends its time without the GIL, so only it gains from threads."""
        staged, step = Staged(values), self.layout.stripe_rows

        def write(part: range) -> None:
            data = staged.read(part.start - start, len(part))
            self._shard_of(part.start).write(_blocks.write_range, part, data)

        rows = range(start, start + len(values))
        for_each(write, cut(rows, step), threads=min(len(rows) // step, len(self.shards)))

    def read_rows(self, ids: Tensor, out: Tensor) -> None:
        staged, size, block_rows = Staged(out), self.layout.row_bytes, self.layout.block_rows
        for part in self._batches(ids):
            rows, places, groups = self._by_shard(*ids[part.start : part.stop].sort())
            blocks, offsets = (rows // block_rows).tolist(), (rows % block_rows * size).tolist()
            targets = (places * size).tolist()
            with staged.filling(part.start, len(part)) as data:
                for shard, its in groups:
                    shard.read(_blocks.read_rows, blocks[its], offsets[its], targets[its], data)

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        # Only the last of repeated ids is written, so that no reader or kill can find another.
        ids, sources = ids.sort(stable=True)
        is_last = ids != ids.roll(-1)
        is_last[-1:] = True
        ids, sources, staged = ids[is_last], sources[is_last], Staged(values)
        for part in self._batches(ids):
            batch = slice(part.start, part.stop)
            rows, places, groups = self._by_shard(ids[batch], sources[batch])
            for shard, its in groups:
                its_rows, its_places = rows[its].tolist(), places[its].tolist()
                for some in self._transactions(its_rows):
                    shard.write(_blocks.write_rows, its_rows[some], staged.select(its_places[some]))

    def erase(self, rows: range) -> None:
        """Takes time for the blocks that are stored, however long the range is."""

        def erase_some(txn: Transaction, layout: Layout, kind: bytes, start: int) -> int:
            found = _blocks.stored(txn, layout, kind, range(start, rows.stop))
            blocks = list(itertools.islice(found, _BLOCKS_AT_ONCE))
            for block in blocks:
                _blocks.erase(txn, layout, kind, block, rows)
            return (blocks[-1] + 1) * layout.block_rows if blocks else rows.stop

        # Dense records first, or an older row would show from under a sparse one.
        for shard, kind in itertools.product(self._shards_of(rows), (DENSE, SPARSE)):
            start = rows.start
            while start < rows.stop:
                start = shard.write(erase_some, kind, start)

    def stored_ranges(self, rows: range) -> list[range]:
        """Ranges, in order of their starts, outside which none of these rows has been written."""
        shards = self._shards_of(rows)
        spans = sorted(span for shard in shards for span in shard.read(_blocks.spans, rows))
        clipped = (range(max(start, rows.start), min(stop, rows.stop)) for start, stop in spans)
        return [span for span in clipped if span]

    def flush(self) -> None:
        if self.folder.writable:
            self.folder.sync()

    def _shard_of(self, row: int) -> Shard:
        return self.shards[self.layout.shard_of(row)]

    def _shards_of(self, rows: range) -> Iterable[Shard]:
        # So many stripes include a whole round of the shards.
        stripes = itertools.islice(cut(rows, self.layout.stripe_rows), 2 * len(self.shards))
        return dict.fromkeys(self._shard_of(stripe.start) for stripe in stripes)

    def _batches(self, ids: Tensor) -> Iterator[range]:
        return cut(range(len(ids)), min(_BATCH_IDS, self.layout.rows_in(_BATCH_BYTES)))

    def _by_shard(
        self, ids: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor, list[tuple[Shard, slice]]]:
        """Puts the ids and their places in the order of their shards, and says which has which."""
        numbers, order = self.layout.shard_of(ids).sort(stable=True)
        numbers, counts = numbers.unique_consecutive(return_counts=True)
        bounds = itertools.pairwise(itertools.accumulate(counts.tolist(), initial=0))
        shards = (self.shards[number] for number in numbers.tolist())
        groups = [(shard, slice(*bound)) for shard, bound in zip(shards, bounds, strict=True)]
        return ids.index_select(0, order), places.index_select(0, order), groups

    def _transactions(self, ids: list[int]) -> Iterator[slice]:
        """Cuts ids that rise into parts that touch few blocks each."""
        step, start = self.layout.block_rows, 0
        while (stop := start) < len(ids):
            for _ in range(_BLOCKS_AT_ONCE):
                if stop < len(ids):
                    stop = bisect_left(ids, (ids[stop] // step + 1) * step, stop)
            yield slice(start, stop)
            start = stop
