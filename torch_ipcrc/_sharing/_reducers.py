"""What ``reduce_tensor`` and ``rebuild_cuda_tensor`` run: fast, and with PyTorch's wire form."""

import contextlib
import operator
import warnings
from typing import Any

import torch
from torch import TypedStorage
from torch.multiprocessing import reductions

from .. import _native
from .._compat import _lazy_bits
from .._compat._reductions import CLASS, DEVICE, DTYPE, HANDLE, ITEMS, LAZY_BITS, REQUIRES_GRAD
from .._compat._reductions import stock as _stock
from .._errors import BadMessageError, IpcError
from ._tickets import PEER_TIMEOUT

_QUANTIZED = torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4


def reduce(tensor: torch.Tensor, plain_sizes: bool = True) -> Any:
    """Picklers call this directly, and get plain sizes: a ``torch.Size`` is slow to pickle."""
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
        bits = _lazy_bits.of(tensor)
        return _with_lazy_bits(reduced[0], reduced[1], bits) if bits else reduced
    # Looked up each time, as PyTorch does: a framework may have wrapped it.
    return rebuild if arguments[DEVICE] < 0 else reductions.rebuild_cuda_tensor, arguments


def _with_lazy_bits(function: Any, arguments: tuple[Any, ...], bits: int) -> Any:
    """PyTorch's reducer leaves them out, and the receiver would then read other values."""
    if len(arguments) == ITEMS:
        items = list(arguments)
        if _is_ours(arguments):
            items[LAZY_BITS] = bits
        else:
            # The one item of PyTorch's own message that can change and still open without us.
            items[CLASS] = items[CLASS], bits
        return function, tuple(items)
    return _lazy_bits.add_to_cpu_message(function, arguments, bits)


def _is_ours(arguments: tuple[Any, ...]) -> bool:
    return isinstance(arguments[HANDLE], bytes) and _native.is_ours(arguments[HANDLE])


def rebuild(*arguments: Any) -> Any:
    """A host tensor's pickle names this, so that opening it imports the package."""
    tensor = _native.rebuild(arguments, PEER_TIMEOUT)
    if tensor is not None:
        return tensor
    if _is_ours(arguments) and arguments[DTYPE] not in _QUANTIZED:
        return _rebuild_converted(arguments)
    if type(arguments[CLASS]) is not tuple:
        return _stock["rebuild_cuda_tensor"](*arguments)
    kind, bits = arguments[CLASS]
    tensor = _stock["rebuild_cuda_tensor"](kind, *arguments[1:])
    _lazy_bits.apply(tensor, bits)
    return tensor


def _rebuild_converted(arguments: tuple[Any, ...]) -> Any:
    """For a tuple that came back with lists or NumPy's numbers in it.

    PyTorch's code is no use here: it spends the message before it finds a fault in the tuple, and
    it grows a storage that is too small.
    """
    items = list(arguments)
    with contextlib.suppress(TypeError):
        items[1:3] = (tuple(map(operator.index, numbers)) for numbers in items[1:3])
        for place in 3, DEVICE, LAZY_BITS:
            items[place] = operator.index(items[place])
        items[REQUIRES_GRAD] = bool(items[REQUIRES_GRAD])
        if (tensor := _native.rebuild(tuple(items), PEER_TIMEOUT)) is not None:
            return tensor
    raise BadMessageError(
        "this message's sizes, strides, offset or device are not integers, or its dtype is not a "
        "torch.dtype. Change nothing in it but the device's index."
    )
