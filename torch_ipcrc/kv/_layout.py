"""A table's shape, and the sizes by which ``csrc/kv/layout.h`` places its rows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool"),
    )
}
DEFAULT_SHARDS = 32
MAX_SHARDS = 4096
MAX_ROWS = 2**62
# LMDB's values end at 4 GiB.
MAX_BLOCK_BYTES = 2**30
# A row's slot in its block is stored in 16 bits.
MAX_BLOCK_ROWS = 2**16

# A range pays for each block that it spans, and a lone row for each page of its block.
BLOCK_BYTES = 2**17
# A stripe lies in one shard, and is one thread's share of a range.
STRIPE_BYTES = 2**21


class Layout(NamedTuple):
    """All of it is stored with the table, so the sizes above bind only new tables."""

    rows: int
    width: int
    dtype: torch.dtype
    shards: int
    block_rows: int
    stripe_blocks: int

    @classmethod
    def choose(cls, rows: int, width: int, dtype: torch.dtype, shards: int) -> "Layout":
        row_bytes = width * dtype.itemsize
        # A power of two, as most callers' ranges are: they then write whole blocks.
        block_rows = min(1 << (max(BLOCK_BYTES // row_bytes, 1).bit_length() - 1), MAX_BLOCK_ROWS)
        stripe_blocks = STRIPE_BYTES // BLOCK_BYTES if row_bytes <= BLOCK_BYTES else 1
        return cls(rows, width, dtype, shards, block_rows, stripe_blocks)

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def sizes(self) -> tuple[int, ...]:
        """The fields of the C++ layout."""
        return self.rows, self.row_bytes, self.shards, self.block_rows, self.stripe_blocks

    def rows_in(self, nbytes: int) -> int:
        return max(nbytes // self.row_bytes, 1)


def cut(rows: range, step: int) -> Iterator[range]:
    """Cuts a range at every multiple of ``step``."""
    start = rows.start
    while start < rows.stop:
        stop = min(start - start % step + step, rows.stop)
        yield range(start, stop)
        start = stop
