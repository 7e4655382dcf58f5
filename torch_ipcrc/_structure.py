"""What the compiled code leaves to Python when it writes or reads a ticket.

A composite is anything but a plain value, a container or a dense tensor. It travels as a sequence
of those, which ends with its kind. Nothing here unpickles or imports, so a ticket can't make its
receiver run code.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from . import _native
from ._errors import IpcError

HOST_INDEX = -1

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_ROW_LAYOUTS = {str(layout): layout for layout in (torch.sparse_csr, torch.sparse_bsr)}
_COLUMN_LAYOUTS = {str(layout): layout for layout in (torch.sparse_csc, torch.sparse_bsc)}


def take_apart(obj: object, path: Sequence[object]) -> tuple[Any, ...]:
    name = "obj" + "".join(f"[{step!r}]" for step in path)
    if isinstance(obj, tuple):
        return *obj, type(obj).__name__, " ".join(obj._fields), "named"  # type: ignore[attr-defined]
    if not isinstance(obj, Tensor):
        raise TypeError(
            f"{name} is of type {type(obj).__name__}, which share() can't send. It takes tensors, "
            "and dicts, lists and tuples of them and of plain values; for a module, pass its "
            "state_dict()."
        )
    if obj.requires_grad and not obj.is_leaf:
        raise RuntimeError(
            f"{name} is part of an autograd graph, which can't cross processes. Send its detach()."
        )
    if obj.layout is not torch.jagged and type(obj) not in (Tensor, nn.Parameter):
        raise TypeError(
            f"{name} is a {type(obj).__name__}, and a ticket can't name a subclass. Send the plain "
            "tensors in it, or put it on a torch.multiprocessing queue."
        )
    if not (obj.is_cuda or obj.is_cpu or obj.is_meta):
        raise TypeError(f"{name} is on {obj.device}. Move it to a CUDA GPU or the CPU.")
    *parts, kind = _tensor_parts(obj.detach(), name)
    return *parts, isinstance(obj, nn.Parameter), obj.requires_grad, kind


def _tensor_parts(tensor: Any, name: str) -> tuple[Any, ...]:
    layout = str(tensor.layout)
    if tensor.layout is torch.jagged:
        return tensor.values(), tensor.offsets(), tensor.lengths(), tensor._ragged_idx, "jagged"
    if tensor.is_nested:
        shapes = [
            tensor._nested_tensor_size(),
            tensor._nested_tensor_strides(),
            tensor._nested_tensor_storage_offsets(),
        ]
        return tensor.values(), *(shape.tolist() for shape in shapes), "nested"
    if tensor.is_quantized:
        data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
            tensor.untyped_storage()
        )
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return data, str(tensor.dtype), *geometry, *_quantizer(tensor), "quantized"
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced(), "coo"
    if layout in _ROW_LAYOUTS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values(), tensor.shape, layout
    if layout in _COLUMN_LAYOUTS:
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values(), tensor.shape, layout
    if tensor.layout is torch.strided:
        raise ValueError(f"{name} has no storage for its elements. Give it memory first.")
    raise TypeError(f"{name} has the layout {layout}. Send its to_dense().")


def _quantizer(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return scales, zero_points, tensor.q_per_channel_axis()


def put_together(items: list[Any]) -> Any:
    """The inverse of ``take_apart``."""
    *parts, first, second, kind = items
    if kind == "named":
        return collections.namedtuple(first, second, rename=True)(*parts)
    tensor = _tensor_from(kind, parts)
    if first:
        return nn.Parameter(tensor, second)
    return tensor.detach().requires_grad_() if second else tensor


def _tensor_from(kind: str, parts: list[Any]) -> Tensor:
    if kind == "jagged":
        return torch.nested.nested_tensor_from_jagged(*parts)
    if kind == "nested":
        shapes = (torch.tensor(part, dtype=torch.int64, device="cpu") for part in parts[1:])
        return torch._nested_view_from_buffer(parts[0], *shapes)
    if kind == "quantized":
        data, dtype, offset, size, stride, *quantizer = parts
        tensor = _empty_quantized(size, _DTYPES[dtype], data.device, *quantizer)
        return tensor.set_(data.untyped_storage(), offset, size, stride)
    where: dict[str, Any] = {"device": parts[1].device, "check_invariants": False}
    if kind == "coo":
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], **where)
    layout = (_ROW_LAYOUTS | _COLUMN_LAYOUTS)[kind]
    return torch.sparse_compressed_tensor(*parts, layout=layout, **where)


def _empty_quantized(
    size: list[int],
    dtype: torch.dtype,
    device: torch.device,
    scale: Any,
    zero: Any,
    axis: Any = None,
) -> Tensor:
    if axis is None:
        return torch._empty_affine_quantized(
            size, scale=scale, zero_point=zero, dtype=dtype, device=device
        )
    return torch._empty_per_channel_affine_quantized(
        size, scales=scale, zero_points=zero, axis=axis, dtype=dtype, device=device
    )


def shareable_copy(storage: UntypedStorage) -> UntypedStorage:
    """Cudagraph trees overwrite their outputs at the next step, whoever still has them."""
    copy: UntypedStorage = storage.clone() if _native.is_recycled(storage) else storage
    if _native.is_recycled(copy):
        raise IpcError(
            'a tensor can\'t be sent from inside a graph of mode="reduce-overhead". Return it and '
            "send it then, or use torch.ops.ipcrc.share."
        )
    if not _native.is_shareable(copy):
        raise ValueError(
            "this CUDA tensor's memory is from another allocator, so it can't be shared. Import "
            "torch_ipcrc before the first CUDA call, or copy it into a torch_ipcrc.empty()."
        )
    return copy


def device_at(index: int) -> torch.device:
    if index < 0:
        return torch.device("cpu" if index == HOST_INDEX else "meta")
    return torch.device("cuda", index)


def without_data(index: int, size: int) -> UntypedStorage:
    # The sender may have had more GPUs, and an empty tensor is as good on any.
    missing = index >= 0 and index >= torch.cuda.device_count()
    return UntypedStorage(size, device="cuda" if missing else device_at(index))
