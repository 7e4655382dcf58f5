"""Fast stand-ins for ``reduce_tensor`` and ``rebuild_cuda_tensor``, with the same wire form.

PyTorch's two function objects stay, and only their code is changed. Programs import them by name
before they import us, compare them, and pickle them, which fails for one that has been replaced.
"""

import contextlib
import gc
import operator
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import TypedStorage
from torch.multiprocessing import reductions

from .. import _native
from .._errors import BadMessageError, IpcError
from ._tickets import PEER_TIMEOUT

# The code of the two stand-ins runs with PyTorch's globals, where this is the one name of ours.
_torch_ipcrc = sys.modules[__name__]
_stock: dict[str, Callable[..., Any]] = {}

# Places among the arguments of rebuild_cuda_tensor. See csrc/torch/python/reducer_bindings.cpp.
_CLASS, _DTYPE, _DEVICE, _HANDLE, _REQUIRES_GRAD, _LAZY_BITS, _ITEMS = 0, 5, 6, 7, 10, 12, 15
# The lazy bits, as in csrc/ipc/wire/ticket.h.
_CONJUGATE, _NEGATIVE = 4, 8
_QUANTIZED = torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4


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
    try:
        arguments = _native.reduce(tensor, TypedStorage, plain_sizes)
    except IpcError as error:
        if tensor.untyped_storage().nbytes() > 0:
            raise
        # PyTorch's receiver gives such a tensor new memory, and a program may fill or ignore that.
        warnings.warn(f"{error} It arrives uninitialized.", RuntimeWarning, stacklevel=2)
        arguments = None
    if arguments is None:
        reduced = _stock["reduce_tensor"](tensor)
        bits = _CONJUGATE * tensor.is_conj() | _NEGATIVE * tensor.is_neg()
        return _with_lazy_bits(reduced[0], reduced[1], bits) if bits else reduced
    # Looked up each time, as PyTorch does: a framework may have wrapped it.
    return rebuild if arguments[_DEVICE] < 0 else reductions.rebuild_cuda_tensor, arguments


def _with_lazy_bits(function: Any, arguments: tuple[Any, ...], bits: int) -> Any:
    """PyTorch's reducer leaves them out, so that other values would arrive."""
    if len(arguments) == _ITEMS:
        items = list(arguments)
        if _is_ours(arguments):
            items[_LAZY_BITS] = bits
        else:
            # The one item of PyTorch's own message that can change and still open without us.
            items[_CLASS] = items[_CLASS], bits
        return function, tuple(items)
    if function is not reductions.rebuild_tensor:
        return function, arguments
    # A CPU tensor. These are the functions of torch.save, which every receiver has.
    kind, storage, (*geometry, requires_grad) = arguments
    metadata = {
        name: True for name, bit in (("conj", _CONJUGATE), ("neg", _NEGATIVE)) if bits & bit
    }
    hooks: OrderedDict[int, Any] = OrderedDict()
    plain = storage, *geometry, requires_grad, hooks, metadata
    if kind is not torch.nn.Parameter:
        return torch._utils._rebuild_tensor_v2, plain
    data = torch._utils._rebuild_tensor_v2(*plain).detach()
    return torch._utils._rebuild_parameter, (data, requires_grad, hooks)


def set_lazy_bits(tensor: torch.Tensor, bits: int) -> None:
    torch._C._set_conj(tensor, bool(bits & _CONJUGATE))
    torch._C._set_neg(tensor, bool(bits & _NEGATIVE))


def _is_ours(arguments: tuple[Any, ...]) -> bool:
    return isinstance(arguments[_HANDLE], bytes) and _native.is_ours(arguments[_HANDLE])


def rebuild(*arguments: Any) -> Any:
    """A host tensor's pickle names this, so that opening it imports the package."""
    tensor = _native.rebuild(arguments, PEER_TIMEOUT)
    if tensor is not None:
        return tensor
    if _is_ours(arguments) and arguments[_DTYPE] not in _QUANTIZED:
        return _rebuild_converted(arguments)
    if type(arguments[_CLASS]) is not tuple:
        return _stock["rebuild_cuda_tensor"](*arguments)
    kind, bits = arguments[_CLASS]
    tensor = _stock["rebuild_cuda_tensor"](kind, *arguments[1:])
    set_lazy_bits(tensor, bits)
    return tensor


def _rebuild_converted(arguments: tuple[Any, ...]) -> Any:
    """For a tuple that came back with lists or NumPy's numbers in it.

    PyTorch's code would spend the message before it finds a fault, and grow a storage to fit.
    """
    items = list(arguments)
    with contextlib.suppress(TypeError):
        items[1:3] = (tuple(map(operator.index, numbers)) for numbers in items[1:3])
        for place in 3, _DEVICE, _LAZY_BITS:
            items[place] = operator.index(items[place])
        items[_REQUIRES_GRAD] = bool(items[_REQUIRES_GRAD])
        if (tensor := _native.rebuild(tuple(items), PEER_TIMEOUT)) is not None:
            return tensor
    raise BadMessageError(
        "this message's sizes, strides, offset or device are not integers, or its dtype is not a "
        "torch.dtype. Change nothing in it but the device's index."
    )


def _pytorchs_own(name: str) -> Any:
    """The function that PyTorch defined, even if a framework has put another in its place."""
    namespace = vars(reductions)

    def is_it(candidate: object) -> bool:
        return (
            type(candidate) is types.FunctionType
            and candidate.__globals__ is namespace
            and candidate.__code__.co_name == name
        )

    if is_it(namespace[name]):
        return namespace[name]
    return next(filter(is_it, gc.get_referrers(namespace)), None)


def stand_in() -> None:
    namespace = vars(reductions)
    namespace["_torch_ipcrc"] = _torch_ipcrc
    for ours in reduce_tensor, rebuild_cuda_tensor:
        name = ours.__name__
        _stock[name] = namespace[name]
        if (theirs := _pytorchs_own(name)) is not None:
            _stock[name] = types.FunctionType(theirs.__code__, namespace, name)
            theirs.__code__ = ours.__code__
    registered: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for kind in torch.Tensor, torch.nn.Parameter:
        if getattr(registered.get(kind), "__code__", None) is reduce_tensor.__code__:
            ForkingPickler.register(kind, reduce)
