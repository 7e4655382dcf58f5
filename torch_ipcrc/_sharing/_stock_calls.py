"""Puts our sharing under PyTorch's own calls: queues, pipes, pools and ``reduce_tensor``.

The wire form stays PyTorch's, because frameworks take it apart and call its functions directly.
The storage methods beneath it are shadowed, and each leaves what is not ours to the original. That
is enough to be correct; ``_reducers`` makes it fast.
"""

import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing import reductions

from .. import _native
from .._errors import BadMessageError, IpcError
from . import _reducers
from ._host_memory import move_lock, warn_if_inherited
from ._structure import HOST_INDEX, shareable_copy, why_unshareable
from ._tickets import PEER_TIMEOUT

_stock_share = UntypedStorage._share_cuda_
_stock_open = UntypedStorage._new_shared_cuda
_stock_release = UntypedStorage._release_ipc_counter_cuda
_stock_is_shared = UntypedStorage.is_shared
_stock_share_memory = UntypedStorage.share_memory_
_stock_reduce_storage = reductions.reduce_storage
_stock_cache_get = reductions.shared_cache.get
# What PyTorch's allocator and ours say of memory that they did not allocate.
_NOT_AN_ALLOCATORS = "invalid device pointer", "not from PyTorch's allocator"


def _share_cuda_(self: UntypedStorage) -> tuple[Any, ...]:
    """Items 6 to 9 and 11 to 14 of the tuple from ``reduce_tensor``.

    Receivers tell storages apart by the handle, so what is new with each send goes where
    it has its reference counter.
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
        return _stock_share(storage)  # type: ignore[no-any-return]
    except RuntimeError as error:
        # The rest are faults of the device or the system, and name themselves.
        if not storage.is_cuda or not any(text in str(error) for text in _NOT_AN_ALLOCATORS):
            raise
        raise IpcError(why_unshareable(storage)) from error


def _is_ours(part: object) -> bool:
    return isinstance(part, bytes) and _native.is_ours(part)


def _new_shared_cuda(*items: Any) -> UntypedStorage:
    if len(items) != 8 or not (_is_ours(items[1]) or _is_ours(items[4])):
        return _stock_open(*items)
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
    storage = _new_shared_cuda(*items)
    if lazy_bits := items[5]:
        stock, thread = torch._utils._rebuild_tensor, threading.get_ident()

        def rebuild_once(typed: Any, *geometry: Any) -> Any:
            tensor = stock(typed, *geometry)
            if threading.get_ident() == thread:
                torch._utils._rebuild_tensor = stock
                if typed._untyped_storage._cdata == opened:
                    _reducers.set_lazy_bits(tensor, lazy_bits)
            return tensor

        opened = storage._cdata
        torch._utils._rebuild_tensor = rebuild_once  # type: ignore[assignment]
    return storage


def _cached_storage(key: Any) -> Any:
    """PyTorch's cache would hand out a storage that has been resized since. We have our own."""
    return None if isinstance(key, tuple) and _is_ours(key[0]) else _stock_cache_get(key)


def _release_ipc_counter_cuda(delivery: bytes, offset: int) -> None:
    """What a framework calls in place of an open, if it has the storage already."""
    if _is_ours(delivery):
        _native.open_again(delivery, PEER_TIMEOUT)
    else:
        _stock_release(delivery, offset)


def _is_shared(self: UntypedStorage) -> bool:
    return _stock_is_shared(self) or _native.is_shareable(self) or _native.is_inherited(self)


def _share_memory_(self: UntypedStorage, *args: Any, **kwargs: Any) -> UntypedStorage:
    """Moving one of our host storages would silently part it from the processes that have it."""
    with move_lock(self):
        if not (_native.is_shareable(self) or _native.is_inherited(self)):
            _stock_share_memory(self, *args, **kwargs)
    return self


def rebuild_storage(*items: Any) -> UntypedStorage:
    return _new_shared_cuda(*items)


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
    return rebuild_storage, _share_cuda_(storage)


def take_over() -> None:
    _share_memory_.__doc__ = _stock_share_memory.__doc__
    shadows = {
        "_share_cuda_": _share_cuda_,
        "_new_shared_cuda": staticmethod(_new_shared_cuda),
        "_release_ipc_counter_cuda": staticmethod(_release_ipc_counter_cuda),
        "is_shared": _is_shared,
        "share_memory_": _share_memory_,
    }
    for name, shadow in shadows.items():
        setattr(torch.UntypedStorage, name, shadow)
    # Under its own name too, where init_reductions() looks when a framework calls it again.
    reductions.reduce_storage = reduce_storage
    ForkingPickler.register(UntypedStorage, reduce_storage)
    reductions.shared_cache.get = _cached_storage  # type: ignore[method-assign]
    _reducers.stand_in()
