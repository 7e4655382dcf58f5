"""One shard: its transactions, and its LMDB environment, which is opened at need."""

from __future__ import annotations

import errno
import resource
import threading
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

# The shards of all tables that have an environment, oldest first.
_open: dict[Shard, None] = {}


class Shard:
    """LMDB runs without locks of its own, so it needs one writer or only readers at a time.

    A job may be run twice, and must keep no view of the map once it returns.
    """

    def __init__(self, folder: Folder, locks: Locks, number: int) -> None:
        self._folder, self._locks, self._number = folder, locks, number
        self._environment: lmdb.Environment | None = None
        self.mutex = threading.Lock()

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
        _open.pop(self, None)
        if environment is not None:
            environment.close()

    def _transact(self, write: bool, job: Callable[..., T], *args: object, **kwargs: object) -> T:
        import lmdb

        with self.mutex:
            try:
                self._locks.lock_shard(self._number, EXCLUSIVE if write else SHARED)
                overflows = 0
                while True:
                    environment = self._environment or self._map(overflows)
                    try:
                        with environment.begin(write=write, buffers=True) as txn:
                            return job(txn, self._folder.layout, *args, **kwargs)
                    except (lmdb.MapFullError, lmdb.MapResizedError):
                        # This process or another has outgrown the map. set_mapsize() would leave
                        # the environment without one if it failed.
                        self.close()
                        overflows += 1
            except lmdb.Error as error:
                self.close()
                raise explain(error, self._folder.shard_file(self._number)) from error
            finally:
                self._locks.unlock_shard(self._number)

    def _map(self, overflows: int) -> lmdb.Environment:
        import lmdb

        path = self._folder.shard_file(self._number)
        length = self._folder.shard_length(self._number)
        # Room costs only addresses, which are plenty unless they are limited.
        room = max(length, 2**28) if _limit(resource.RLIMIT_AS) is None else 2**21 + length // 8
        size = length + (room << overflows)
        # An environment has two descriptors. All together get half of the process's.
        _close_all_but((_limit(resource.RLIMIT_NOFILE) or 2**20) // 4 - 1)
        try:
            self._environment = open_environment(path, size, self._folder.writable)
        except lmdb.Error as error:
            if explain(error, path).errno not in (errno.EMFILE, errno.ENOMEM):
                raise
            _close_all_but(0)
            self._environment = open_environment(path, size, self._folder.writable)
        _open[self] = None
        return self._environment


def _close_all_but(count: int) -> None:
    if len(_open) > count:
        for shard in _open.copy():
            shard.close_if_idle()
            if len(_open) <= count:
                return


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft
