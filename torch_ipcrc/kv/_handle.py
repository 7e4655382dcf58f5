"""The life of an open table: opening, calls in flight, closing and forking."""

import contextlib
import importlib
import os
import threading
import weakref
from collections.abc import Iterator

from ._folder import Folder
from ._layout import Layout
from ._store import Store

_registry_lock = threading.Lock()
_stores: weakref.WeakValueDictionary[object, Store] = weakref.WeakValueDictionary()
_handles: weakref.WeakSet["Handle"] = weakref.WeakSet()
_users: weakref.WeakKeyDictionary[Store, set[object]] = weakref.WeakKeyDictionary()
_held_for_fork: list[Store] = []


class Handle:
    """One open of a folder. It is closed apart from any other open of the same folder."""

    def __init__(self, path: str, new: Layout | None) -> None:
        # With the lock, so that no fork copies a half-made import or environment.
        with _registry_lock:
            importlib.import_module("lmdb")
            folder = Folder(path, new)
            store = _stores.get(folder.identity)
            if store is None or store.layout != folder.layout:
                store = _stores[folder.identity] = Store(folder)
            elif not store.folder.is_in_place():
                store.folder.path = path
            self.path, self.layout = path, folder.layout
            self._store: Store | None = store
            # Each is held by its thread for the length of a call.
            self._calls: set[threading.RLock] = set()
            token, users = object(), _users.setdefault(store, set())
            users.add(token)
            self._release = weakref.finalize(self, _release, store, users, token)
            self._release.atexit = False
            _handles.add(self)

    @property
    def closed(self) -> bool:
        return self._store is None

    @contextlib.contextmanager
    def call(self) -> Iterator[Store]:
        with (running := threading.RLock()):
            # Before looking at the store, so that close() either sees this call or stops it.
            self._calls.add(running)
            try:
                if (store := self._store) is None:
                    raise ValueError(f"the table in {self.path} is closed. Open it again.")
                yield store
            finally:
                self._calls.discard(running)

    def close(self) -> None:
        store, self._store = self._store, None
        if store is None:
            return
        try:
            for running in self._calls.copy():
                with running:
                    pass
            if store.has_written and store.folder.is_in_place():
                store.flush()
        finally:
            self._release()


def _release(store: Store, users: set[object], token: object) -> None:
    """The collector may run this anywhere, so it waits for no lock. Shards reopen at need."""
    users.discard(token)
    if not users:
        for shard in store.shards:
            shard.close_if_idle()


def _before_fork() -> None:
    """The child must close what it inherits, and can't close an environment that is in use."""
    _registry_lock.acquire()
    _held_for_fork.extend(_users)
    for store in _held_for_fork:
        for shard in store.shards:
            shard.mutex.acquire()


def _after_fork_in_parent() -> None:
    while _held_for_fork:
        for shard in _held_for_fork.pop().shards:
            shard.mutex.release()
    _registry_lock.release()


def _after_fork_in_child() -> None:
    while _held_for_fork:
        store = _held_for_fork.pop()
        for shard in store.shards:
            shard.close()
        # This descriptor would share the parent's locks, and keep them after its death.
        store.locks.close()
        store.start_afresh()
    for handle in _handles:
        handle._calls = set()
    _registry_lock.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
