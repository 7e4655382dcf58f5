"""Tells when a storage is about to give its block back."""

import weakref
from collections.abc import Callable

import torch


class _Resize:
    """Shadows the ``resize_`` of one storage, with which FSDP frees a buffer."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = weakref.ref(storage)
        self.callbacks: list[Callable[[], object]] = []

    def __call__(self, size: int) -> object:
        storage = self._storage()
        if storage is None:
            # It died between the lookup and the call, so nobody can see its size.
            return None
        while self.callbacks:
            self.callbacks.pop()()
        return torch.UntypedStorage.resize_(storage, size)


def before_release(storage: torch.UntypedStorage, callback: Callable[[], None]) -> None:
    """Calls back once. PyTorch keeps a storage's Python object for as long as the storage."""
    finalizer = weakref.finalize(storage, callback)
    finalizer.atexit = False
    vars(storage).setdefault("resize_", _Resize(storage)).callbacks.append(finalizer)
