"""Rows as the keys and values of one shard. Each function works inside its caller's transaction.

A block's key is its number. A *dense* value is all of the block's rows. Any shorter value is
*sparse*: the rows that were written, in order, and then the slot of each. A dense value has no
header, so that it goes to LMDB straight from a tensor's memory.
"""

from __future__ import annotations

import itertools
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ._layout import Layout, cut

if TYPE_CHECKING:
    import lmdb

    Transaction = lmdb.Transaction[memoryview]

# Big-endian, so that LMDB's order of keys is the order of rows.
_key = struct.Struct(">Q").pack
_SLOT_BYTES = 2

# Neighbouring rows of one block: the slot of the first, and the bytes of all.
Run = tuple[int, memoryview]


def read_range(txn: Transaction, layout: Layout, rows: range, out: memoryview) -> None:
    size, block_bytes = layout.row_bytes, layout.block_bytes
    at = 0
    for part in cut(rows, layout.block_rows):
        block, slot = divmod(part.start, layout.block_rows)
        value, nbytes = txn.get(_key(block)), len(part) * size
        if value is None or len(value) != block_bytes:
            value = memoryview(_to_dense(layout, *_parse_sparse(layout, value)))
        out[at : at + nbytes] = value[slot * size : slot * size + nbytes]
        at += nbytes


def write_range(txn: Transaction, layout: Layout, rows: range, data: memoryview) -> None:
    size, block_rows = layout.row_bytes, layout.block_rows
    at = 0
    for part in cut(rows, block_rows):
        block, slot = divmod(part.start, block_rows)
        piece = data[at : at + len(part) * size]
        if len(part) == block_rows:
            txn.put(_key(block), piece)
        else:
            _update(txn, layout, block, [(slot, piece)])
        at += len(piece)


def read_rows(
    txn: Transaction, layout: Layout, ids: Sequence[int], places: Iterable[int], out: memoryview
) -> None:
    """Copies row ``ids[p]`` to row ``p`` of ``out``, for each place. Best in the order of ids."""
    size, block_rows, block_bytes = layout.row_bytes, layout.block_rows, layout.block_bytes
    get, zeros = txn.get, memoryview(bytes(size))
    first = stop = 0
    for place in places:
        row, at = ids[place], place * size
        if not first <= row < stop:
            block = row // block_rows
            first, value = block * block_rows, get(_key(block))
            stop = first + block_rows
            if value is not None and len(value) == block_bytes:
                data, slots = value, None
            else:
                data, slots = _parse_sparse(layout, value)
        index = row - first
        if slots is not None:
            index = bisect_left(slots, index)
            if index == len(slots) or slots[index] != row - first:
                out[at : at + size] = zeros
                continue
        index *= size
        out[at : at + size] = data[index : index + size]


def write_rows(txn: Transaction, layout: Layout, ids: Sequence[int], data: memoryview) -> None:
    """Stores row ``p`` of ``data`` as row ``ids[p]``. The ids rise."""
    size, block_rows = layout.row_bytes, layout.block_rows
    for block, places in itertools.groupby(range(len(ids)), lambda p: ids[p] // block_rows):
        runs = [(ids[p] % block_rows, data[p * size : (p + 1) * size]) for p in places]
        _update(txn, layout, block, runs)


def erase(txn: Transaction, layout: Layout, blocks: Iterable[int], rows: range) -> None:
    """Makes those rows of these stored blocks that lie in ``rows`` read as zeros."""
    size, block_rows = layout.row_bytes, layout.block_rows
    for block in blocks:
        first = block * block_rows
        start, stop = max(rows.start - first, 0), min(rows.stop - first, block_rows)
        value = txn.get(_key(block)) if stop - start < block_rows else None
        if value is not None and len(value) == layout.block_bytes:
            _update(txn, layout, block, [(start, memoryview(bytes((stop - start) * size)))])
            continue
        data, slots = _parse_sparse(layout, value)
        i, j = bisect_left(slots, start), bisect_left(slots, stop)
        if kept := b"".join([data[: i * size], data[j * size :], slots[:i], slots[j:]]):
            txn.put(_key(block), kept)
        else:
            txn.delete(_key(block))


def stored(txn: Transaction, layout: Layout, rows: range) -> Iterator[int]:
    """The stored blocks that these rows touch, in order. It reads only keys."""
    cursor = txn.cursor()
    if rows and cursor.set_range(_key(rows.start // layout.block_rows)):
        last = (rows.stop - 1) // layout.block_rows
        blocks = (int.from_bytes(key, "big") for key in cursor.iternext(values=False))
        yield from itertools.takewhile(lambda block: block <= last, blocks)


def _update(txn: Transaction, layout: Layout, block: int, runs: Iterable[Run]) -> None:
    size, old = layout.row_bytes, txn.get(_key(block))
    if old is not None and len(old) == layout.block_bytes:
        value = bytearray(old)
        for slot, piece in runs:
            value[slot * size : slot * size + len(piece)] = piece
    else:
        data, old_slots = _parse_sparse(layout, old)
        value, slots = bytearray(data), array("H", old_slots.tobytes())
        for slot, piece in runs:
            stop = slot + len(piece) // size
            i, j = bisect_left(slots, slot), bisect_left(slots, stop)
            value[i * size : j * size] = piece
            slots[i:j] = array("H", range(slot, stop))
        # A value's length tells its kind, so a sparse one must be the shorter.
        if len(slots) * (size + _SLOT_BYTES) < layout.block_bytes:
            value += slots.tobytes()
        else:
            value = _to_dense(layout, memoryview(value), memoryview(slots))
    txn.put(_key(block), value)


_NO_ROWS = memoryview(b""), memoryview(b"").cast("H")


def _parse_sparse(layout: Layout, value: memoryview | None) -> tuple[memoryview, memoryview]:
    if value is None:
        return _NO_ROWS
    end = len(value) // (layout.row_bytes + _SLOT_BYTES) * layout.row_bytes
    return value[:end], value[end:].cast("H")


def _to_dense(layout: Layout, data: memoryview, slots: memoryview) -> bytearray:
    size, dense = layout.row_bytes, bytearray(layout.block_bytes)
    if slots and slots[-1] - slots[0] + 1 == len(slots):
        dense[slots[0] * size : slots[0] * size + len(data)] = data
    else:
        for index, slot in enumerate(slots):
            dense[slot * size : (slot + 1) * size] = data[index * size : (index + 1) * size]
    return dense
