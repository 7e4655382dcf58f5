"""Fast stand-ins for ``reduce_tensor`` and ``rebuild_cuda_tensor``, with the same wire form.

PyTorch's two function objects stay, and only their code is changed. Programs import them by name
before they import us, compare them, and pickle them, which fails for one that has been replaced.
"""

import sys
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import TypedStorage
from torch.multiprocessing import reductions

from . import _native
from ._sharing import PEER_TIMEOUT

# The code of the two stand-ins runs with PyTorch's globals, where this is the one name of ours.
_torch_ipcrc = sys.modules[__name__]
_stock: dict[str, Callable[..., Any]] = {}


def reduce_tensor(tensor: torch.Tensor) -> Any:
    return _torch_ipcrc.reduce(tensor, plain_sizes=False)


def rebuild_cuda_tensor(
    tensor_cls: Any,
    tensor_size: Any,
    tensor_stride: Any,
    tensor_offset: Any,
    storage_cls: Any,
    dtype: Any,
    storage_device: Any,
    storage_handle: Any,
    storage_size_bytes: Any,
    storage_offset_bytes: Any,
    requires_grad: Any,
    ref_counter_handle: Any,
    ref_counter_offset: Any,
    event_handle: Any,
    event_sync_required: Any,
) -> Any:
    return _torch_ipcrc.rebuild(
        tensor_cls,
        tensor_size,
        tensor_stride,
        tensor_offset,
        storage_cls,
        dtype,
        storage_device,
        storage_handle,
        storage_size_bytes,
        storage_offset_bytes,
        requires_grad,
        ref_counter_handle,
        ref_counter_offset,
        event_handle,
        event_sync_required,
    )


def reduce(tensor: torch.Tensor, plain_sizes: bool = True) -> Any:
    """Picklers call this directly. A ``torch.Size`` would cost them a tenth of the whole trip."""
    arguments = _native.reduce(tensor, TypedStorage, plain_sizes)
    if arguments is None:
        return _stock["reduce_tensor"](tensor)
    # Looked up each time, as PyTorch does: a framework may have wrapped it.
    return rebuild if arguments[6] < 0 else reductions.rebuild_cuda_tensor, arguments


def rebuild(*arguments: Any) -> Any:
    """A host tensor's pickle names this, so that opening it imports the package."""
    tensor = _native.rebuild(arguments, PEER_TIMEOUT)
    return _stock["rebuild_cuda_tensor"](*arguments) if tensor is None else tensor


def stand_in() -> None:
    namespace = vars(reductions)
    namespace["_torch_ipcrc"] = _torch_ipcrc
    for ours in reduce_tensor, rebuild_cuda_tensor:
        name = ours.__name__
        theirs = _stock[name] = namespace[name]
        # One that a framework has wrapped already stays as it is, and is only slower.
        if getattr(theirs, "__globals__", None) is namespace:
            _stock[name] = types.FunctionType(theirs.__code__, namespace, name)
            theirs.__code__ = ours.__code__
    registered: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for kind in torch.Tensor, torch.nn.Parameter:
        if getattr(registered.get(kind), "__code__", None) is reduce_tensor.__code__:
            ForkingPickler.register(kind, reduce)
