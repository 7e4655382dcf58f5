"""How a shard's file is opened with LMDB, and what LMDB's errors mean to the user."""

from __future__ import annotations

import errno
import os
import resource
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import lmdb


def open_environment(path: str, map_size: int, writable: bool) -> lmdb.Environment:
    import lmdb

    # From version 3 the package has two engines, which can't read each other's files.
    engine: dict[str, Any] = {"lib_version": 0} if hasattr(lmdb.Environment, "lib_version") else {}
    return lmdb.open(
        path,
        map_size=map_size,
        subdir=False,
        readonly=not writable,
        mode=0o666,
        # A commit is whole once it is in the page cache, whatever becomes of the process.
        sync=False,
        # A write through the map would meet a full disk as SIGBUS.
        writemap=False,
        # So would LMDB's table of readers, which also keeps the entries of killed processes and
        # can't tell those of two containers apart. Locks stands in for it.
        lock=False,
        max_spare_txns=0,
        **engine,
    )


def explain(error: Exception, path: str) -> OSError:
    """Turns an error of LMDB's or the system's into one that names the cause and the cure."""
    code = _errno_of(error)
    # LMDB reports a short write as EIO.
    if code == errno.EIO:
        code = _cause_of_short_write(path)
    if code is None:
        return damaged(path, f"is not a sound LMDB file ({error})")
    kept = "Nothing stored is lost, but only some rows of this call may be written."
    cure = {
        errno.ENOSPC: f"{kept} Free some space and repeat it",
        errno.EDQUOT: f"{kept} Free some space and repeat it",
        errno.EFBIG: f"{kept} Raise ulimit -f, or use a table with more shards",
        errno.EMFILE: "An open shard takes two descriptors. Close other files, or raise ulimit -n",
        errno.ENOMEM: "A shard is mapped whole. Raise ulimit -v, or use a table with more shards",
    }.get(code)
    return OSError(code, os.strerror(code) + (f". {cure}" if cure else ""), path)


def damaged(path: str, what: str) -> OSError:
    return OSError(f"the table is damaged: {path} {what}. Restore it from a copy or a checkpoint.")


def _errno_of(error: Exception) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    # Before version 3, LMDB's exceptions have only the text.
    return next((n for n in errno.errorcode if f": {os.strerror(n)}" in str(error)), None)


def _cause_of_short_write(path: str) -> int:
    try:
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit != resource.RLIM_INFINITY and os.path.getsize(path) >= limit:
            return errno.EFBIG
        disk = os.statvfs(path)
    except OSError:
        return errno.EIO
    return errno.ENOSPC if disk.f_bavail * disk.f_frsize < 2**24 else errno.EIO
