"""Puts our sharing under PyTorch's own calls: queues, pipes, pools and ``reduce_tensor``.

The wire form stays PyTorch's, because frameworks take it apart and call its functions directly.
The storage methods beneath it are shadowed, and each leaves what is not ours to the original. That
is enough to be correct; ``_reducers`` makes it fast.
"""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing import reductions

from . import _native, _reducers
from ._errors import BadMessageError
from ._sharing import PEER_TIMEOUT
from ._structure import HOST_INDEX, shareable_copy

_stock_share = UntypedStorage._share_cuda_
_stock_open = UntypedStorage._new_shared_cuda
_stock_release = UntypedStorage._release_ipc_counter_cuda
_stock_is_shared = UntypedStorage.is_shared
_stock_share_memory = UntypedStorage.share_memory_
_stock_reduce_storage = reductions.reduce_storage


def _share_cuda_(self: UntypedStorage) -> tuple[Any, ...]:
    """Items 6 to 9 and 11 to 14 of the tuple from ``reduce_tensor``.

    PyTorch keys its cache of open storages by the handle, so what is new with each send goes where
    it has its reference counter.
    """
    if not _native.is_shareable(self):
        if not _native.is_recycled(self):
            return _stock_share(self)  # type: ignore[no-any-return]
        self = shareable_copy(self)
    handle, delivery = _native.send(self)
    device = self.get_device() if self.is_cuda else HOST_INDEX
    return device, handle, self.nbytes(), 0, delivery, 0, b"", False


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


def _release_ipc_counter_cuda(delivery: bytes, offset: int) -> None:
    """All that PyTorch calls when the storage is in its cache."""
    if _is_ours(delivery):
        _native.open_again(delivery, PEER_TIMEOUT)
    else:
        _stock_release(delivery, offset)


def _is_shared(self: UntypedStorage) -> bool:
    return _stock_is_shared(self) or _native.is_shareable(self)


def _share_memory_(self: UntypedStorage, *args: Any, **kwargs: Any) -> UntypedStorage:
    """Moving one of our host storages would silently part it from the processes that have it."""
    if not _native.is_shareable(self):
        _stock_share_memory(self, *args, **kwargs)
    return self


def rebuild_storage(*items: Any) -> UntypedStorage:
    return _new_shared_cuda(*items)


def reduce_storage(storage: UntypedStorage) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Stock PyTorch refuses a bare CUDA storage, and would move one of our host storages."""
    if isinstance(storage, UntypedStorage) and (
        _native.is_shareable(storage) or _native.is_recycled(storage)
    ):
        return rebuild_storage, _share_cuda_(storage)
    return _stock_reduce_storage(storage)  # type: ignore[no-any-return]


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
    _reducers.stand_in()
