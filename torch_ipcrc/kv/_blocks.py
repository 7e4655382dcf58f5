"""Rows as the records of one shard. Each function works inside its caller's transaction.

A block has up to two records. The *dense* one is all of its rows, with no header, so that it goes
to LMDB straight from a tensor's memory. The *sparse* one is some of its rows, and overrides the
dense one. So an unwritten row takes no disk, and writing a few rows does not rewrite their block.
"""

from __future__ import annotations

import itertools
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ._layout import Layout

if TYPE_CHECKING:
    import lmdb

    Transaction = lmdb.Transaction[memoryview]

# A record's kind and its block's number. Big-endian, so that keys sort as rows do.
_KEY = struct.Struct(">cQ")
_key = _KEY.pack
DENSE, SPARSE = b"d", b"s"

_SLOT_BYTES = 2
# A sparse record is rewritten whole, so it must stay small. With more than the first share of the
# rows it is folded into the dense record, and with more than the second it becomes one.
_FOLD_SHARE, _DENSE_SHARE = 1 / 8, 1 / 2
_NO_ROWS = memoryview(b"")


def read_range(txn: Transaction, layout: Layout, rows: range, out: memoryview) -> None:
    size, block_bytes = layout.row_bytes, layout.block_bytes
    blocks, sparse = layout.blocks_of(rows), set(stored(txn, layout, SPARSE, rows))
    # All look-ups come first: each copy pushes their code and data out of the cache.
    values = [txn.get(_key(DENSE, block)) for block in blocks]
    at, skipped, end = 0, rows.start % layout.block_rows * size, len(out)
    for block, value in zip(blocks, values, strict=True):
        if value is None or block in sparse:
            value = memoryview(_merged(layout, value, *_sparse(txn, layout, block)))
        stop = min(at + block_bytes - skipped, end)
        out[at:stop] = value[skipped : skipped + stop - at]
        at, skipped = stop, 0


def write_range(txn: Transaction, layout: Layout, rows: range, data: memoryview) -> None:
    size, block_bytes, whole = layout.row_bytes, layout.block_bytes, []
    sparse = set(stored(txn, layout, SPARSE, rows))
    at, slot, end = 0, rows.start % layout.block_rows, len(data)
    for block in layout.blocks_of(rows):
        stop = at + block_bytes - slot * size
        if slot or stop > end:
            _update(txn, layout, block, [(slot, data[at:stop])])
        else:
            whole.append((_key(DENSE, block), data[at:stop]))
            if block in sparse:
                txn.delete(_key(SPARSE, block))
        at, slot = stop, 0
    # One call holds the GIL only for moments, so other writers seldom have to sleep for it.
    txn.cursor().putmulti(whole)


def read_rows(
    txn: Transaction,
    layout: Layout,
    blocks: Sequence[int],
    offsets: Sequence[int],
    targets: Sequence[int],
    out: memoryview,
) -> None:
    """Copies rows, each given by its block, its offset in that and its offset in ``out``."""
    size, get, any_sparse = layout.row_bytes, txn.get, txn.cursor().set_range(SPARSE)
    current, dense, data, slots = -1, None, _NO_ROWS, _NO_ROWS
    for block, offset, at in zip(blocks, offsets, targets, strict=True):
        if block != current:
            current, dense = block, get(_key(DENSE, block))
            if any_sparse:
                data, slots = _sparse(txn, layout, block)
        if slots:
            index = bisect_left(slots, offset // size)
            if index < len(slots) and slots[index] * size == offset:
                out[at : at + size] = data[index * size : (index + 1) * size]
                continue
        out[at : at + size] = bytes(size) if dense is None else dense[offset : offset + size]


def write_rows(txn: Transaction, layout: Layout, ids: Sequence[int], data: memoryview) -> None:
    """Stores row ``p`` of ``data`` as row ``ids[p]``. The ids rise."""
    size, block_rows = layout.row_bytes, layout.block_rows
    start = 0
    while start < len(ids):
        block = ids[start] // block_rows
        stop = bisect_left(ids, (block + 1) * block_rows, start)
        neighbours = ids[stop - 1] - ids[start] == stop - 1 - start
        step = stop - start if neighbours else 1
        runs = [
            (ids[p] % block_rows, data[p * size : (p + step) * size])
            for p in range(start, stop, step)
        ]
        _update(txn, layout, block, runs)
        start = stop


def erase(txn: Transaction, layout: Layout, kind: bytes, block: int, rows: range) -> None:
    """Takes these rows out of a stored record, or zeroes them if it is dense and has others."""
    size, first = layout.row_bytes, block * layout.block_rows
    start, stop = max(rows.start - first, 0), min(rows.stop - first, layout.block_rows)
    kept: list[bytes | memoryview] = []
    if kind == SPARSE:
        data, slots = _sparse(txn, layout, block)
        i, j = bisect_left(slots, start), bisect_left(slots, stop)
        kept = [data[: i * size], data[j * size :], slots[:i], slots[j:]]
    elif stop - start < layout.block_rows:
        dense = txn.get(_key(DENSE, block), _NO_ROWS)
        kept = [dense[: start * size], bytes((stop - start) * size), dense[stop * size :]]
    if value := b"".join(kept):
        txn.put(_key(kind, block), value)
    else:
        txn.delete(_key(kind, block))


def stored(txn: Transaction, layout: Layout, kind: bytes, rows: range) -> Iterator[int]:
    """The blocks that these rows touch and that have such a record, in order. Reads only keys."""
    blocks, cursor = layout.blocks_of(rows), txn.cursor()
    if not cursor.set_range(_key(kind, blocks.start)):
        return iter(())
    keys, end = map(_KEY.unpack, cursor.iternext(values=False)), (kind, blocks.stop)
    return (block for _, block in itertools.takewhile(end.__gt__, keys))


def spans(txn: Transaction, layout: Layout, rows: range) -> list[tuple[int, int]]:
    """The start and stop of what is stored in the blocks that these rows touch."""
    found: list[tuple[int, int]] = []
    for block in stored(txn, layout, DENSE, rows):
        first = block * layout.block_rows
        start = found.pop()[0] if found and found[-1][1] == first else first
        found.append((start, first + layout.block_rows))
    for block in stored(txn, layout, SPARSE, rows):
        first, (_, slots) = block * layout.block_rows, _sparse(txn, layout, block)
        found.append((first + slots[0], first + slots[-1] + 1))
    return found


def _update(
    txn: Transaction, layout: Layout, block: int, runs: Iterable[tuple[int, memoryview]]
) -> None:
    """Writes runs of neighbouring rows, each given by its first slot and its bytes."""
    size, (old_data, old_slots) = layout.row_bytes, _sparse(txn, layout, block)
    data, slots = bytearray(old_data), array("H", old_slots.tobytes())
    for slot, piece in runs:
        stop = slot + len(piece) // size
        i, j = bisect_left(slots, slot), bisect_left(slots, stop)
        data[i * size : j * size] = piece
        slots[i:j] = array("H", range(slot, stop))
    share = len(slots) / layout.block_rows
    if share < 1:
        dense = txn.get(_key(DENSE, block)) if share > _FOLD_SHARE else None
        if dense is None and share <= _DENSE_SHARE:
            data += slots.tobytes()
            txn.put(_key(SPARSE, block), data)
            return
        data = _merged(layout, dense, memoryview(data), memoryview(slots))
    txn.put(_key(DENSE, block), data)
    txn.delete(_key(SPARSE, block))


def _sparse(txn: Transaction, layout: Layout, block: int) -> tuple[memoryview, memoryview]:
    """The rows of a block's sparse record, and the slot in the block of each. The slots rise."""
    value = txn.get(_key(SPARSE, block))
    if value is None:
        return _NO_ROWS, _NO_ROWS
    size = layout.row_bytes
    end = len(value) // (size + _SLOT_BYTES) * size
    return value[:end], value[end:].cast("H")


def _merged(
    layout: Layout, dense: memoryview | None, data: memoryview, slots: memoryview
) -> bytearray:
    size, rows = layout.row_bytes, bytearray(layout.block_bytes if dense is None else dense)
    into = memoryview(rows)
    if slots and slots[-1] - slots[0] + 1 == len(slots):
        into[slots[0] * size : slots[0] * size + len(data)] = data
    else:
        for index, slot in enumerate(slots):
            into[slot * size : (slot + 1) * size] = data[index * size : (index + 1) * size]
    return rows
