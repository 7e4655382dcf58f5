"""How the rows that a rank owns are cut into the chunks of a checkpoint."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from . import _staging
from ._layout import Layout, cut
from ._library import Call

# A chunk is in memory whole while it is saved or loaded.
CHUNK_BYTES = 2**24
# Unwritten rows always get a chunk of their own from here on. Shorter gaps get one only while the
# runs are few, since each chunk costs about a millisecond.
GAP_BYTES, _FEW_RUNS = 2**20, 4096
# What a run of rows and the gap after it take in a checkpoint, besides the rows.
_RUN_BYTES = 2**12
# A smaller table could be loaded into a tensor by a program that lacks this package.
PACKED_FROM_BYTES = 2**32
# Saving less than this is not worth that risk.
_SMALL_WASTE_BYTES = 2**18
# Bounds the plan's memory, and so counts a few unwritten rows as stored.
_LEAST_GAP_ROWS = 4
_ID_BYTES = 8


def plan(call: Call, layout: Layout, owned: range, pack: bool | None) -> tuple[list[range], bool]:
    """Chunks that tile the owned rows, and whether they are to be packed."""
    starts, stops = _stored_runs(call, owned, _LEAST_GAP_ROWS)
    firsts, ends, gap = _joined(layout, starts, stops)
    if pack is None:
        stored = int((stops - starts).sum()) * layout.row_bytes
        ordinary = int((ends - firsts).sum()) * layout.row_bytes + len(firsts) * _RUN_BYTES
        is_large = layout.rows * layout.row_bytes >= PACKED_FROM_BYTES
        pack = is_large and ordinary > 2 * stored + _SMALL_WASTE_BYTES
    if pack:
        return _packed(layout, owned, starts, stops), True
    return list(_ordinary(layout, owned, firsts, ends, gap)), False


def read_stored(call: Call, layout: Layout, rows: range) -> tuple[Tensor, Tensor]:
    """The ids and the values of those rows that are stored."""
    starts, stops = _stored_runs(call, rows, 1)
    lengths = stops - starts
    ids = (stops - lengths.cumsum(0)).repeat_interleave(lengths)
    ids += torch.arange(len(ids), device="cpu")
    values = torch.empty((len(ids), layout.width), dtype=layout.dtype, device="cpu")
    _staging.read_rows(call, ids, values)
    return ids, values


def _stored_runs(call: Call, rows: range, gap: int) -> tuple[Tensor, Tensor]:
    if not (found := call.stored_runs(rows.start, len(rows), gap)):
        none = torch.empty(0, dtype=torch.int64, device="cpu")
        return none, none
    starts, lengths = torch.frombuffer(found, dtype=torch.int64).view(-1, 2).unbind(1)
    return starts, starts + lengths


def _joined(layout: Layout, starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor, int]:
    """Joins runs across ever longer gaps until they are few. Also returns the least gap left."""
    gap_bytes = _RUN_BYTES
    while True:
        gap = layout.rows_in(min(gap_bytes, GAP_BYTES))
        is_apart = starts[1:] - stops[:-1] >= gap
        starts = torch.cat([starts[:1], starts[1:][is_apart]])
        stops = torch.cat([stops[:-1][is_apart], stops[-1:]])
        if gap_bytes >= GAP_BYTES or len(starts) <= _FEW_RUNS:
            return starts, stops, gap
        gap_bytes *= 2


def _ordinary(
    layout: Layout, owned: range, starts: Tensor, stops: Tensor, gap: int
) -> Iterator[range]:
    """Each chunk is small, or has no stored row."""
    chunk_rows = layout.rows_in(CHUNK_BYTES)
    start = stop = owned.start
    runs = zip([*starts.tolist(), owned.stop], [*stops.tolist(), owned.stop], strict=True)
    for run_start, run_stop in runs:
        if run_start - stop >= gap:
            yield from cut(range(start, stop), chunk_rows)
            yield range(stop, run_start)
            start = run_start
        stop = run_stop
    yield from cut(range(start, stop), chunk_rows)


def _packed(layout: Layout, owned: range, starts: Tensor, stops: Tensor) -> list[range]:
    """Each chunk has few stored rows, however many it spans."""
    step, totals = max(CHUNK_BYTES // (layout.row_bytes + _ID_BYTES), 1), (stops - starts).cumsum(0)
    counts = torch.arange(0, int(totals[-1:].sum()), step, device="cpu")[1:]
    runs = torch.searchsorted(totals, counts, right=True)
    bounds = [owned.start, *(stops[runs] - totals[runs] + counts).tolist(), owned.stop]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds) if start < stop]
