"""What the compiled code leaves to Python when it writes or reads a ticket.

A composite is anything but a plain value, a container or a dense tensor. It travels as a sequence
of those, which ends with its kind. Nothing here unpickles or imports what a ticket names, so a
ticket can make its receiver run only the code of classes that the receiver has registered.
"""

import collections
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _native
from .._compat import _tensors
from .._errors import IpcError
from . import _instances, _shards, _torch_values
from ._places import Place
from ._registry import REGISTERED, form_of, name_of
from ._torch_values import CONSTANTS, TORCH_TUPLES

HOST_INDEX = -1

_BUILDERS = _torch_values.BUILDERS | _instances.BUILDERS | _shards.BUILDERS
_ROW_LAYOUTS = {str(layout): layout for layout in (torch.sparse_csr, torch.sparse_bsr)}
_COLUMN_LAYOUTS = {str(layout): layout for layout in (torch.sparse_csc, torch.sparse_bsc)}


@functools.lru_cache(maxsize=256)
def _named_tuple_class(name: str, fields: str) -> Any:
    # A class can have any name, as "Batch[Tensor]", though namedtuple() takes only identifiers.
    kind = collections.namedtuple("Named", fields, rename=True)  # type: ignore[misc]
    kind.__name__ = kind.__qualname__ = name
    return kind


class NamedTuples:
    """Takes the tuple subclasses of one structure apart, and looks at each class only once."""

    def __init__(self) -> None:
        self._classes: dict[type, tuple[int, str, str]] = {}

    def __call__(self, obj: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """None for one that travels as a plain tuple."""
        kind = type(obj)
        if kind not in self._classes:
            if kind in TORCH_TUPLES:
                return *obj, TORCH_TUPLES[kind], "torch tuple"
            self._classes[kind] = self._describe(kind)
        length, name, fields = self._classes[kind]
        items = tuple(obj) if length >= 0 else ()
        return (*items, name, fields, "named") if len(items) == length else None

    @staticmethod
    def _describe(kind: Any) -> tuple[int, str, str]:
        """The length is -1 unless a receiver can make such a class."""
        try:
            fields = " ".join(kind._fields)
            length = len(_named_tuple_class(kind.__name__, fields)._fields)
        except (AttributeError, SyntaxError, TypeError):
            return -1, "", ""
        return length, kind.__name__, fields


def take_apart(obj: object, path: Sequence[object]) -> tuple[Any, ...]:
    name = Place(path)
    if isinstance(obj, Tensor):
        if obj.requires_grad and not obj.is_leaf:
            raise RuntimeError(
                f"{name} is part of an autograd graph, which can't cross processes. Send its "
                "detach()."
            )
        if type(obj) in (Tensor, nn.Parameter) or obj.layout is torch.jagged:
            return _unusual_tensor(obj, name)
    if type(obj) in REGISTERED:
        return _instances.take_apart(obj, name)
    if isinstance(obj, type) and obj in REGISTERED:
        return name_of(obj), "class"
    if parts := _torch_values.take_apart(obj) or _shards.take_apart(obj):
        return parts
    raise TypeError(_why_refused(type(obj), name))


def _why_refused(cls: type, name: Place) -> str:
    if form_of(cls):
        return (
            f"{name} is of type {cls.__name__}, which is not registered. Call "
            f"torch_ipcrc.register({cls.__name__}) here and in each receiver."
        )
    if issubclass(cls, Tensor):
        return (
            f"{name} is of type {cls.__name__}, a tensor subclass with no __tensor_flatten__ "
            "and __tensor_unflatten__. Add those and register it, or send the plain tensors in it."
        )
    return (
        f"{name} is of type {cls.__name__}, which share() can't send. It takes tensors, plain "
        "values, dicts, lists, tuples and what torch_ipcrc.register() takes; for a module, pass "
        "its state_dict()."
    )


def _unusual_tensor(obj: Tensor, name: Place) -> tuple[Any, ...]:
    if not (obj.is_cuda or obj.is_cpu or obj.is_meta):
        raise TypeError(f"{name} is on {obj.device}. Move it to a CUDA GPU or the CPU.")
    *parts, kind = _tensor_parts(obj.detach(), name)
    return *parts, isinstance(obj, nn.Parameter), obj.requires_grad, kind


def _tensor_parts(tensor: Any, name: Place) -> tuple[Any, ...]:
    layout = str(tensor.layout)
    if tensor.layout is torch.jagged:
        ragged = _tensors.jagged_geometry(tensor)
        return tensor.values(), tensor.offsets(), tensor.lengths(), *ragged, "jagged"
    if tensor.is_nested and tensor.size(0) == 0:
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device), "empty nested"
    if tensor.is_nested:
        return tensor.values(), *_tensors.nested_shapes(tensor), "nested"
    if tensor.is_quantized:
        # What the receiver could not rebuild must not be sent.
        _tensors.quantized.require()
        data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
            tensor.untyped_storage()
        )
        geometry = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return data, str(tensor.dtype), *geometry, *_quantizer(tensor), "quantized"
    size = tuple(tensor.shape)
    if tensor.layout is torch.sparse_coo:
        return *_tensors.coo_parts(tensor), size, tensor.is_coalesced(), "coo"
    if layout in _ROW_LAYOUTS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values(), size, layout
    if layout in _COLUMN_LAYOUTS:
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values(), size, layout
    if tensor.layout is torch.strided:
        raise ValueError(
            f"{name} has no storage for its elements, as after a resize of its storage to 0. "
            "Give it memory first."
        )
    raise TypeError(f"{name} has the layout {layout}. Send its to_dense().")


def _quantizer(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return scales, zero_points, tensor.q_per_channel_axis()


class Assembler:
    """Puts the composites of one ticket together, and makes each named tuple's class only once."""

    def __init__(self) -> None:
        self._classes: dict[tuple[str, str], Any] = {}

    def __call__(self, items: list[Any]) -> Any:
        if items[-1] in _BUILDERS:
            return _BUILDERS[items[-1]](*items[:-1])
        *parts, first, second, kind = items
        if kind == "named":
            if (first, second) not in self._classes:
                self._classes[first, second] = _named_tuple_class(first, second)
            return self._classes[first, second]._make(parts)
        tensor = _tensor_from(kind, parts)
        if first:
            return nn.Parameter(tensor, second)
        return tensor.detach().requires_grad_() if second else tensor


def _tensor_from(kind: str, parts: list[Any]) -> Tensor:
    if kind == "jagged":
        return torch.nested.nested_tensor_from_jagged(*parts)
    if kind == "empty nested":
        return torch.nested.nested_tensor([], dtype=parts[0].dtype, device=parts[0].device)
    if kind == "nested":
        return _tensors.nested_view(parts[0], parts[1:])
    if kind == "quantized":
        data, dtype, offset, size, stride, *quantizer = parts
        tensor = _tensors.empty_quantized(CONSTANTS[dtype], data.device, *quantizer)
        _check_quantized_fits(tensor, data.numel(), offset, size, stride)
        return tensor.set_(data.untyped_storage(), offset, size, stride)
    where: dict[str, Any] = {"device": parts[1].device, "check_invariants": False}
    if kind == "coo":
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], **where)
    layout = (_ROW_LAYOUTS | _COLUMN_LAYOUTS)[kind]
    return torch.sparse_compressed_tensor(*parts, layout=layout, **where)


def _check_quantized_fits(
    like: Tensor, nbytes: int, offset: int, size: Sequence[int], stride: Sequence[int]
) -> None:
    last = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    per_byte = {torch.quint4x2: 2, torch.quint2x4: 4}.get(like.dtype, 1)
    if 0 not in size and (last + 1) * like.element_size() > nbytes * per_byte:
        raise ValueError("a quantized tensor has no storage for its elements.")


def shareable_copy(storage: UntypedStorage) -> UntypedStorage:
    """Copies an output of cudagraph trees, which overwrite it at the next step, shared or not."""
    copy: UntypedStorage = storage.clone() if _native.is_recycled(storage) else storage
    if _native.is_recycled(copy):
        raise IpcError(
            'a tensor can\'t be sent from inside a graph of mode="reduce-overhead". Return it and '
            "send it then, or use torch.ops.ipcrc.share."
        )
    if not _native.is_shareable(copy):
        raise ValueError(why_unshareable(copy))
    return copy


def why_unshareable(storage: UntypedStorage) -> str:
    """For a CUDA storage that is not in our heaps."""
    if storage.nbytes() == 0:
        return "this CUDA storage has no memory, as after a resize to 0. Give it memory first."
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        return (
            "this CUDA tensor was made with caching switched off, so it can't be shared. Unset "
            "PYTORCH_NO_CUDA_MEMORY_CACHING, or copy it into a torch_ipcrc.empty()."
        )
    if not _native.is_installed():
        return (
            "this CUDA tensor's memory is from another allocator, so it can't be shared. Import "
            "torch_ipcrc before the first CUDA call, or copy it into a torch_ipcrc.empty()."
        )
    return (
        "this CUDA tensor's memory is from another allocator, so it can't be shared: that of a "
        "MemPool, a library, a stock sender or a cudaMalloc hook, or cudaMalloc itself while "
        "caching was off. Copy it into a torch_ipcrc.empty()."
    )


def device_at(index: int) -> torch.device:
    if index < 0:
        return torch.device("cpu" if index == HOST_INDEX else "meta")
    return torch.device("cuda", index)


def without_data(index: int, size: int) -> UntypedStorage:
    # The sender may have had more GPUs, and an empty tensor is as good on any.
    missing = index >= 0 and index >= torch.cuda.device_count()
    return UntypedStorage(size, device="cuda" if missing else device_at(index))
