"""Puts our sharing under PyTorch's own calls: queues, pipes, pools and ``reduce_tensor``.

The wire form stays PyTorch's, because frameworks take it apart and call its functions directly.
The storage methods beneath it are shadowed, and each leaves what is not ours to the original. That
is enough to be correct; ``_reducers`` makes it fast.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing import reductions

from .. import _native
from .._compat import _lazy_bits, _reductions, _storages
from .._compat._patches import Patches
from .._errors import BadMessageError, IpcError
from . import _reducers
from ._host_memory import move_lock, warn_if_inherited
from ._structure import HOST_INDEX, shareable_copy, why_unshareable
from ._tickets import PEER_TIMEOUT

_stock = _storages.current_methods()
_stock_reduce_storage = reductions.reduce_storage
# What PyTorch's allocator and ours say of memory that they did not allocate.
_NOT_AN_ALLOCATORS = "invalid device pointer", "not from PyTorch's allocator"


def _share(self: UntypedStorage) -> tuple[Any, ...]:
    """Items 6 to 9 and 11 to 14 of the tuple from ``reduce_tensor``.

    Receivers tell storages apart by the handle. So the delivery, which is new with each send, takes
    the place of PyTorch's reference counter.
    """
    if not _native.is_shareable(self):
        if not _native.is_recycled(self):
            return _share_the_stock_way(self)
        self = shareable_copy(self)
    handle, delivery = _native.send_storage(self)
    device = self.get_device() if self.is_cuda else HOST_INDEX
    return device, handle, self.nbytes(), 0, delivery, 0, b"", False


def _share_the_stock_way(storage: UntypedStorage) -> tuple[Any, ...]:
    try:
        return _stock.share(storage)
    except RuntimeError as error:
        # The rest are faults of the device or the system, and name themselves.
        if not storage.is_cuda or not any(text in str(error) for text in _NOT_AN_ALLOCATORS):
            raise
        raise IpcError(why_unshareable(storage)) from error


def _is_ours(part: object) -> bool:
    return isinstance(part, bytes) and _native.is_ours(part)


def _open(*items: Any) -> UntypedStorage:
    if len(items) != _storages.ITEMS or not (_is_ours(items[1]) or _is_ours(items[4])):
        return _stock.open(*items)
    device, handle, _, _, delivery, *_ = items
    if not (isinstance(device, int) and isinstance(handle, bytes) and isinstance(delivery, bytes)):
        raise BadMessageError(
            "this message's device is not an int, or its handles are not bytes. "
            "Change nothing in it but the device's index."
        )
    return _native.open(handle, delivery, PEER_TIMEOUT, device)


def open_first(*items: Any) -> UntypedStorage:
    """For the message that made this process import the package.

    PyTorch's own ``rebuild_cuda_tensor`` is still running for it, and knows of no lazy bits. They
    are set as it makes the tensor.
    """
    storage = _open(*items)
    if lazy_bits := items[5]:
        _lazy_bits.apply_to_next_tensor(storage, lazy_bits)
    return storage


def _release(delivery: bytes, offset: int) -> None:
    """What a framework calls in place of an open, if it has the storage already."""
    if _is_ours(delivery):
        _native.open_again(delivery, PEER_TIMEOUT)
    else:
        _stock.release(delivery, offset)


def _is_shared(self: UntypedStorage) -> bool:
    return _stock.is_shared(self) or _native.is_shareable(self) or _native.is_inherited(self)


def _share_memory(self: UntypedStorage, *args: Any, **kwargs: Any) -> UntypedStorage:
    """If one of our host storages moved, its holders would no longer see its writes."""
    with move_lock(self):
        if not (_native.is_shareable(self) or _native.is_inherited(self)):
            _stock.share_memory(self, *args, **kwargs)
    return self


def rebuild_storage(*items: Any) -> UntypedStorage:
    return _open(*items)


def reduce_storage(storage: UntypedStorage) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Stock PyTorch refuses a bare CUDA storage, and would move one of our host storages."""
    if not isinstance(storage, UntypedStorage):
        return _stock_reduce_storage(storage)  # type: ignore[no-any-return]
    with move_lock(storage):
        if not (_native.is_shareable(storage) or _native.is_recycled(storage)):
            if storage.is_cuda:
                raise IpcError(f"Cannot pickle CUDA storage: {why_unshareable(storage)}")
            warn_if_inherited(storage)
            return _stock_reduce_storage(storage)  # type: ignore[no-any-return]
    return rebuild_storage, _share(storage)


def take_over(patches: Patches) -> None:
    _share_memory.__doc__ = _stock.share_memory.__doc__
    ours = _storages.Methods(_share, _open, _release, _is_shared, _share_memory)
    _storages.shadow_methods(patches, ours)
    _reductions.replace_storage_reducer(patches, reduce_storage)
    _reductions.bypass_storage_cache(patches, _is_ours)
    _reductions.replace_tensor_functions(patches, _reducers)


def _keep_pickled_name(function: Callable[..., Any], module: str) -> None:
    """Messages name these functions, and so do the lists of what an unpickler may load."""
    sys.modules[module] = sys.modules[function.__module__]
    function.__module__ = module


_keep_pickled_name(_reducers.rebuild, "torch_ipcrc._reducers")
_keep_pickled_name(rebuild_storage, "torch_ipcrc._stock_calls")
