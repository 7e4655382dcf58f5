"""One shard: its transactions, and its LMDB environment, which is opened at need."""

from __future__ import annotations

import errno
import resource
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ._environment import explain, open_environment
from ._folder import Folder
from ._layout import Layout
from ._locks import EXCLUSIVE, SHARED, Locks

if TYPE_CHECKING:
    import lmdb

    from ._blocks import Transaction

P = ParamSpec("P")
T = TypeVar("T")

# The shards of all tables that have an environment, oldest first. Each keeps its store alive, so
# that no second store is made for a file that LMDB has open.
_open: dict[Shard, object] = {}


class Shard:
    """LMDB runs without locks of its own, so it needs one writer or only readers at a time.

    A job may be run twice, and must keep no view of the map once it returns.
    """

    def __init__(self, store: object, folder: Folder, locks: Locks, number: int) -> None:
        self._store = weakref.ref(store)
        self._folder, self._locks, self._number = folder, locks, number
        self._environment: lmdb.Environment | None = None
        self.mutex = threading.Lock()
        self.map_size = 0

    def read(
        self, job: Callable[Concatenate[Transaction, Layout, P], T], *a: P.args, **k: P.kwargs
    ) -> T:
        return self._transact(False, job, *a, **k)

    def write(
        self, job: Callable[Concatenate[Transaction, Layout, P], T], *a: P.args, **k: P.kwargs
    ) -> T:
        return self._transact(True, job, *a, **k)

    def close_if_idle(self) -> None:
        if self.mutex.acquire(blocking=False):
            try:
                self.close()
            finally:
                self.mutex.release()

    def close(self) -> None:
        """The caller has the mutex."""
        environment, self._environment = self._environment, None
        if environment is not None:
            environment.close()
        _open.pop(self, None)

    def _transact(self, write: bool, job: Callable[..., T], *args: object, **kwargs: object) -> T:
        import lmdb

        with self.mutex:
            try:
                self._locks.lock_shard(self._number, EXCLUSIVE if write else SHARED)
                overflows, made_room = 0, False
                while True:
                    try:
                        environment = self._environment or self._map(overflows)
                        with environment.begin(write=write, buffers=True) as txn:
                            return job(txn, self._folder.layout, *args, **kwargs)
                    except (lmdb.MapFullError, lmdb.MapResizedError):
                        # This process or another has outgrown the map. set_mapsize() would leave
                        # the environment without one if it failed.
                        self.close()
                        overflows += 1
                    except lmdb.Error as error:
                        self.close()
                        explained = explain(error, self._folder.shard_file(self._number))
                        if made_room or explained.errno not in (errno.EMFILE, errno.ENOMEM):
                            raise explained from error
                        _close_oldest_until(lambda: not _open)
                        made_room = True
            finally:
                self._locks.unlock_shard(self._number)

    def _map(self, overflows: int) -> lmdb.Environment:
        length = self._folder.shard_length(self._number)
        # Room costs only addresses, which are plenty unless they are limited.
        room = max(length, 2**28) if _limit(resource.RLIMIT_AS) is None else 2**22 + length // 8
        self.map_size = length + (room << overflows)
        _close_oldest_until(lambda: _within_budget(self.map_size))
        path = self._folder.shard_file(self._number)
        self._environment = open_environment(path, self.map_size, self._folder.writable)
        _open[self] = self._store()
        return self._environment


def _within_budget(map_size: int) -> bool:
    """Whether one more environment leaves half the descriptors, and addresses, for other uses."""
    descriptors, addresses = _limit(resource.RLIMIT_NOFILE), _limit(resource.RLIMIT_AS)
    if descriptors is not None and 2 * (len(_open) + 1) > descriptors // 2:
        return False
    if addresses is None:
        return True
    with open("/proc/self/statm", "rb") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    return map_size + sum(shard.map_size for shard in _open.copy()) <= addresses - used - map_size


def _close_oldest_until(enough: Callable[[], bool]) -> None:
    for shard in _open.copy():
        if enough():
            return
        shard.close_if_idle()


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft
