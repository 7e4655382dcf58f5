"""Locks on shards and on ranges of rows, among threads and processes.

Between processes they are locks on bytes of one file, which the kernel releases when their process
dies. All threads share one descriptor, so they must first exclude each other.
"""

import contextlib
import ctypes
import fcntl
import os
import struct
import threading
from collections.abc import Iterator

from ._folder import Folder
from ._layout import MAX_SHARDS

# F_OFD_SETLK and F_OFD_SETLKW, which not every build of Python names. Unlike with lockf(), threaded
# processes get no false report of deadlock, and closing another descriptor releases nothing.
_SET, _SET_AND_WAIT = 37, 38
# For calls that can't block. Among many threads, getting the GIL back costs more than they do.
_fcntl_with_gil = ctypes.PyDLL(None).fcntl
_flock = struct.Struct("hhqqi4x").pack

SHARED, EXCLUSIVE, _UNLOCKED = fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK
# Each shard has two bytes, and then each row has one.
_FIRST_ROW = 2 * MAX_SHARDS


class Locks:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._mutex = threading.Lock()
        # The ranges that threads have or wait for, oldest first. Each lock is held until its end.
        self._claims: list[tuple[range, threading.Lock]] = []

    def __del__(self) -> None:
        self.close()

    def open(self) -> int:
        with self._mutex:
            if self._descriptor is None:
                self._descriptor = self._folder.open_lock_file()
            return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def lock_shard(self, shard: int, kind: int) -> None:
        """The caller has the shard's mutex."""
        # The kernel lets new readers overtake a waiting writer, for ever if they are many. So they
        # pass a gate, which a writer shuts before it waits.
        gate = 2 * shard
        if kind == SHARED:
            self._set(SHARED, gate, 2)
            self._set(_UNLOCKED, gate, 1)
        else:
            self._set(EXCLUSIVE, gate, 1)
            self._set(EXCLUSIVE, gate + 1, 1)

    def unlock_shard(self, shard: int) -> None:
        self._set(_UNLOCKED, 2 * shard, 2)

    @contextlib.contextmanager
    def writing(self, rows: range) -> Iterator[None]:
        """Keeps other writers off these rows, of which there is at least one."""
        done = threading.Lock()
        claim = rows, done
        with done:
            try:
                with self._mutex:
                    earlier = [lock for other, lock in self._claims if _overlap(rows, other)]
                    self._claims.append(claim)
                for lock in earlier:
                    with lock:
                        pass
                try:
                    self._set(EXCLUSIVE, _FIRST_ROW + rows.start, len(rows))
                    yield
                finally:
                    self._set(_UNLOCKED, _FIRST_ROW + rows.start, len(rows))
            finally:
                with self._mutex:
                    self._claims = [other for other in self._claims if other is not claim]

    def _set(self, kind: int, start: int, length: int) -> None:
        descriptor = self._descriptor
        if descriptor is None:
            if kind == _UNLOCKED:
                return
            descriptor = self.open()
        request = _flock(kind, os.SEEK_SET, start, length, 0)
        if _fcntl_with_gil(descriptor, _SET, request) != 0:
            fcntl.fcntl(descriptor, _SET_AND_WAIT, request)


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
