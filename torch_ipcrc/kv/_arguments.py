"""Checks of what callers pass. They all run before anything is changed."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._layout import DEFAULT_SHARDS, DTYPES, MAX_ROWS, MAX_SHARDS, Layout

# LMDB's values end at 4 GiB.
_MAX_ROW_BYTES = 2**30


def requested_layout(
    shape: Sequence[int] | None, dtype: torch.dtype | None, shards: int | None
) -> Layout | None:
    """The layout of the table that these arguments would create, if they have a shape."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in DTYPES.values()):
        raise TypeError(f"dtype must be one of torch's {', '.join(DTYPES)}, and is {dtype!r}.")
    shards = DEFAULT_SHARDS if shards is None else _integer("shards", shards)
    if not 1 <= shards <= MAX_SHARDS:
        raise ValueError(f"shards must be from 1 to {MAX_SHARDS}, and is {shards}.")
    if shape is None:
        return None
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"shape must be (rows, width), and is {shape!r}.")
    rows, width = _integer("rows", shape[0]), _integer("width", shape[1])
    dtype = dtype or torch.float32
    if not (0 <= rows <= MAX_ROWS and 0 < width * dtype.itemsize <= _MAX_ROW_BYTES):
        raise ValueError(
            f"shape must have from 0 to 2**62 rows of 1 byte to 1 GiB, and is {(rows, width)}."
        )
    if rows * width >= 2**63:
        raise ValueError(f"shape must have under 2**63 elements, and is {(rows, width)}.")
    return Layout.choose(rows, width, dtype, shards)


def check_agreement(
    path: str,
    layout: Layout,
    shape: Sequence[int] | None,
    dtype: torch.dtype | None,
    shards: int | None,
) -> None:
    for name, given, stored in [
        ("shape", None if shape is None else tuple(shape), (layout.rows, layout.width)),
        ("dtype", dtype, layout.dtype),
        ("shards", shards, layout.shards),
    ]:
        if given is not None and given != stored:
            raise ValueError(
                f"the table in {path} has {name}={stored}, not {given}. Leave {name} out to open "
                "it as it is, or use another folder."
            )


def checked_range(layout: Layout, dim: int, start: int, length: int) -> range:
    if _integer("dim", dim) != 0:
        raise ValueError(f"dim must be 0, since a table is read and written by rows, and is {dim}.")
    start, length = _integer("start", start), _integer("length", length)
    if not 0 <= start <= start + length <= layout.rows:
        raise IndexError(
            f"start={start} and length={length} are out of bounds for a table of {layout.rows} "
            "rows. Neither may be negative, and their sum may not exceed the rows."
        )
    return range(start, start + length)


def checked_ids(layout: Layout, ids: Tensor | Sequence[int]) -> tuple[Tensor, range]:
    """The ids as a copy on the CPU, which no other thread can change, and the rows they span."""
    if not isinstance(ids, Tensor):
        try:
            ids = torch.as_tensor(ids, dtype=None if len(ids) else torch.int64, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"ids must be a tensor or a list of 64-bit ints: {error}.") from None
    _check_has_data("ids", ids)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be integers, and are {ids.dtype}.")
    if ids.dim() != 1:
        raise ValueError(f"ids must have one dimension, and have {ids.dim()}. Flatten them.")
    ids = ids.to("cpu", torch.int64, copy=True)
    if len(ids) == 0:
        return ids, range(0)
    low, high = map(int, ids.aminmax())
    if low < 0 or high >= layout.rows:
        raise IndexError(
            f"id {low if low < 0 else high} is out of bounds for a table of {layout.rows} rows. "
            "Ids count from 0."
        )
    return ids, range(low, high + 1)


def check_values(layout: Layout, values: Tensor, rows: int) -> None:
    _check_has_data("values", values)
    if values.shape != (rows, layout.width):
        raise ValueError(
            f"values must have shape {(rows, layout.width)}, a row of the table's width for each "
            f"row written, and have {tuple(values.shape)}."
        )
    if values.dtype != layout.dtype:
        raise TypeError(
            f"values must have the table's dtype, {layout.dtype}, and have {values.dtype}. "
            f"Convert them with .to({layout.dtype})."
        )


def _check_has_data(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor with memory of its own: not a sparse, nested or meta "
            "tensor, nor a wrapper such as a DTensor. Convert it first."
        )


def _integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an int, and is {value!r}.")
