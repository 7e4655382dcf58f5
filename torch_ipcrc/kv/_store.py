"""Reads and writes across a table's shards. The arguments have been checked."""

import collections
import contextlib
import errno
import itertools
from collections.abc import Iterator

from torch import Tensor

from . import _blocks
from ._folder import Folder
from ._layout import Layout, cut
from ._locks import Locks
from ._shard import Shard
from ._staging import Staged
from ._threads import for_each

# Ids are turned into Python's numbers this many at a time, and at most these bytes of their rows.
_BATCH_IDS, _BATCH_BYTES = 2**16, 2**25
# Blocks that one transaction erases.
_ERASED_AT_ONCE = 1024


class Store:
    """A process has one for each folder, since LMDB can open a file only once in a process."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.layout = folder, folder.layout
        self.start_afresh()

    def start_afresh(self) -> None:
        self.locks = Locks(self.folder)
        self.shards = [Shard(self.folder, self.locks, n) for n in range(self.layout.shards)]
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

        def read(part: range) -> None:
            with staged.filling(part.start - start, len(part)) as data:
                self._shard_of(part.start).read(_blocks.read_range, part, data)

        for_each(read, *self._stripes(start, len(out)))

    def write_range(self, start: int, values: Tensor) -> None:
        staged = Staged(values)

        def write(part: range) -> None:
            data = staged.read(part.start - start, len(part))
            self._shard_of(part.start).write(_blocks.write_range, part, data)

        for_each(write, *self._stripes(start, len(values)))

    def read_rows(self, ids: Tensor, out: Tensor) -> None:
        # On this thread alone: nearly all of the work needs the GIL.
        staged = Staged(out)
        for part in cut(range(len(ids)), min(_BATCH_IDS, self.layout.rows_in(_BATCH_BYTES))):
            batch = ids[part.start : part.stop].tolist()
            with staged.filling(part.start, len(part)) as data:
                for shard, places in self._by_shard(batch):
                    places.sort(key=batch.__getitem__)
                    shard.read(_blocks.read_rows, batch, places, data)

    def write_rows(self, ids: Tensor, values: Tensor) -> None:
        staged, layout = Staged(values), self.layout
        ids, sources = ids.sort(stable=True)
        last = ids != ids.roll(-1)
        last[-1:] = True
        ids, sources = ids[last], sources[last]

        def transactions() -> Iterator[tuple[Shard, list[int], list[int]]]:
            for part in cut(range(len(ids)), _BATCH_IDS):
                batch = ids[part.start : part.stop].tolist()
                rows = sources[part.start : part.stop].tolist()
                groups = [self._transactions(*group, batch) for group in self._by_shard(batch)]
                # Round the shards, so that the threads don't queue for one.
                for turn in itertools.zip_longest(*groups):
                    for shard, places in filter(None, turn):
                        yield shard, [batch[p] for p in places], [rows[p] for p in places]

        def write(transaction: tuple[Shard, list[int], list[int]]) -> None:
            shard, rows, places = transaction
            shard.write(_blocks.write_rows, rows, staged.select(places))

        for_each(write, transactions(), min(len(ids) // layout.stripe_blocks, 2))

    def erase(self, rows: range) -> None:
        """Takes time for the blocks that are stored, however long the range is."""

        def erase_some(txn: "_blocks.Transaction", layout: Layout, start: int) -> int:
            found = _blocks.stored(txn, layout, range(start, rows.stop))
            blocks = list(itertools.islice(found, _ERASED_AT_ONCE))
            _blocks.erase(txn, layout, blocks, rows)
            return (blocks[-1] + 1) * layout.block_rows if blocks else rows.stop

        for shard in self._shards_of(rows):
            start = rows.start
            while start < rows.stop:
                start = shard.write(erase_some, start)

    def stored_ranges(self, rows: range) -> list[range]:
        """Ranges, in order and apart, outside which none of these rows has been written."""

        def runs(txn: "_blocks.Transaction", layout: Layout) -> list[tuple[int, int]]:
            found: list[tuple[int, int]] = []
            for block in _blocks.stored(txn, layout, rows):
                first = found.pop()[0] if found and found[-1][1] == block else block
                found.append((first, block + 1))
            return found

        step = self.layout.block_rows
        blocks = sorted(run for shard in self._shards_of(rows) for run in shard.read(runs))
        return [range(max(a * step, rows.start), min(b * step, rows.stop)) for a, b in blocks]

    def flush(self) -> None:
        if self.folder.writable:
            for_each(self.folder.sync_shard, range(len(self.shards)), len(self.shards))

    def _stripes(self, start: int, length: int) -> tuple[Iterator[range], int]:
        """The parts of a range that lie in one stripe each, and the threads that they are worth."""
        step = self.layout.stripe_rows
        return cut(range(start, start + length), step), min(length // step, len(self.shards))

    def _shard_of(self, row: int) -> Shard:
        return self.shards[self.layout.shard_of(row)]

    def _shards_of(self, rows: range) -> list[Shard]:
        stripes = itertools.islice(cut(rows, self.layout.stripe_rows), len(self.shards))
        return [self._shard_of(stripe.start) for stripe in stripes]

    def _by_shard(self, ids: list[int]) -> list[tuple[Shard, list[int]]]:
        step, count = self.layout.stripe_rows, len(self.shards)
        places = collections.defaultdict(list)
        for place, row in enumerate(ids):
            places[row // step % count].append(place)
        return [(self.shards[number], group) for number, group in places.items()]

    def _transactions(
        self, shard: Shard, places: list[int], ids: list[int]
    ) -> Iterator[tuple[Shard, list[int]]]:
        """Cuts one shard's places, whose ids rise, so that each part rewrites a stripe's worth."""
        step = self.layout.block_rows
        blocks = (list(group) for _, group in itertools.groupby(places, lambda p: ids[p] // step))
        while some := list(itertools.islice(blocks, self.layout.stripe_blocks)):
            yield shard, list(itertools.chain.from_iterable(some))
