"""Checks of what callers pass. They all run before anything is changed."""

import contextlib
import copy
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._layout import DEFAULT_SHARDS, DTYPES, MAX_BLOCK_BYTES, MAX_ROWS, MAX_SHARDS, Layout
from ._staging import is_plain

_UNADDABLE = torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64

Ids = Tensor | Sequence[Any] | int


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
    if not (0 <= rows <= MAX_ROWS and 0 < width * dtype.itemsize <= MAX_BLOCK_BYTES):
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


def check_dim(dim: int) -> None:
    if _integer("dim", dim) != 0:
        raise ValueError(f"dim must be 0, since a table is read and written by rows, and is {dim}.")


def checked_range(layout: Layout, dim: int, start: int, length: int) -> range:
    check_dim(dim)
    start, length = _integer("start", start), _integer("length", length)
    if not 0 <= start <= start + length <= layout.rows:
        raise IndexError(
            f"start={start} and length={length} are out of bounds for a table of {layout.rows} "
            "rows. Neither may be negative, and their sum may not exceed the rows."
        )
    return range(start, start + length)


def checked_ids(ids: Ids) -> Tensor:
    """The ids as contiguous int64 on the CPU. Their bounds are checked where they are used."""
    if not isinstance(ids, Tensor):
        try:
            ids = _tensor_of(ids)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"ids must be a tensor or a list of 64-bit ints: {error}.") from None
        if ids.numel() == 0:
            ids = ids.long()
    _with_data("ids", ids)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be integers, and are {ids.dtype}.")
    if ids.dtype == torch.int64 and is_plain(ids):
        return ids
    return torch.empty(ids.shape, dtype=torch.int64, device="cpu").copy_(ids)


def _tensor_of(ids: Any) -> Tensor:
    try:
        # torch takes no NumPy array that runs backwards or can't be written.
        return torch.as_tensor(copy.copy(ids) if hasattr(ids, "strides") else ids, device="cpu")
    except TypeError:
        # Nor does it take NumPy's uint64 scalars, which a loop over hashed ids gives.
        return torch.as_tensor(_as_ints(ids), device="cpu")


def _as_ints(ids: Any) -> Any:
    return list(map(_as_ints, ids)) if isinstance(ids, (list, tuple)) else operator.index(ids)


def checked_flat_ids(ids: Ids) -> Tensor:
    if (checked := checked_ids(ids)).dim() != 1:
        raise ValueError(f"ids must have one dimension, and have {checked.dim()}. Flatten them.")
    return checked


def ids_to_write(layout: Layout, ids: Tensor) -> tuple[Tensor, range]:
    """A flat copy of checked ids, which no other thread can change, and the rows that they span."""
    ids = ids.flatten().clone()
    if len(ids) == 0:
        return ids, range(0)
    low, high = map(int, ids.aminmax())
    if low < 0 or high >= layout.rows:
        raise IndexError(
            f"id {low if low < 0 else high} is out of bounds for a table of {layout.rows} rows. "
            "Ids count from 0."
        )
    return ids, range(low, high + 1)


def check_values(layout: Layout, values: Tensor, *rows: int) -> None:
    _with_data("values", values)
    if values.shape != (*rows, layout.width):
        raise ValueError(
            f"values must have shape {(*rows, layout.width)}, a row of the table's width for each "
            f"row written, and have {tuple(values.shape)}."
        )
    if values.dtype != layout.dtype:
        raise TypeError(
            f"values must have the table's dtype, {layout.dtype}, and have {values.dtype}. "
            f"Convert them with .to({layout.dtype})."
        )


def assigned_values(layout: Layout, values: Tensor | float, *rows: int) -> Tensor:
    """A number, or a tensor that broadcasts, stands for all the rows."""
    if isinstance(values, numbers.Real):
        values = torch.tensor(values, dtype=layout.dtype, device="cpu")
    values = _with_data("values", values)
    with contextlib.suppress(RuntimeError):
        values = values.expand(*rows, layout.width)
    check_values(layout, values, *rows)
    return values


def check_addition(layout: Layout, alpha: float) -> None:
    if not isinstance(alpha, numbers.Real):
        raise TypeError(f"alpha must be a number, and is {alpha!r}.")
    if layout.dtype in _UNADDABLE:
        raise TypeError(
            f"torch can't add {layout.dtype}. Read the rows, convert them, and write them back."
        )
    if not layout.dtype.is_floating_point and alpha % 1:
        raise TypeError(f"alpha must be whole for a table of {layout.dtype}, and is {alpha}.")


def _with_data(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor with memory of its own: not a sparse, nested or meta "
            "tensor, nor a wrapper such as a DTensor. Convert it first."
        )
    if tensor.untyped_storage().nbytes() == 0 < tensor.numel():
        raise ValueError(
            f"the storage of {name} has been freed, as FSDP does between uses of a parameter. "
            "Pass a tensor that has its data."
        )
    return tensor


def _integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an int, and is {value!r}.")
