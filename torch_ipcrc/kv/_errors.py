"""What the errors of LMDB and of the system mean to a table's user."""

import errno
import os
import resource


def explain(code: int, path: str | bytes, damage: str = "") -> Exception:
    """Turns an errno into an error that names the cause and the cure. 0 stands for ``damage``."""
    path = os.fsdecode(path)
    if code == 0:
        return damaged(path, damage)
    if code == errno.EBADF:
        return ValueError(f"the table in {path} is closed. Open it again.")
    if code == errno.ENOENT:
        message = "the table was moved or deleted while it was open. Open it anew"
        return FileNotFoundError(code, message, path)
    # LMDB reports a short write as EIO.
    if code == errno.EIO:
        code = _cause_of_short_write(path)
    kept = "Nothing stored is lost, but only some rows of this call may be written."
    cure = {
        errno.ENOSPC: f"{kept} Free some space",
        errno.EDQUOT: f"{kept} Free some space",
        errno.EFBIG: f"{kept} Raise ulimit -f, or use a table with more shards",
        errno.EMFILE: "Each open shard takes descriptors. Close other files, or raise ulimit -n",
        errno.ENOMEM: "A shard is mapped whole. Raise ulimit -v, or use a table with more shards",
    }.get(code)
    return OSError(code, os.strerror(code) + (f". {cure}" if cure else ""), path)


def damaged(path: str, what: str) -> OSError:
    return OSError(f"the table is damaged: {path} {what}. Restore it from a copy or a checkpoint.")


def _cause_of_short_write(path: str) -> int:
    try:
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit != resource.RLIM_INFINITY and os.path.getsize(path) >= limit:
            return errno.EFBIG
        disk = os.statvfs(path)
    except OSError:
        return errno.EIO
    return errno.ENOSPC if disk.f_bavail * disk.f_frsize < 2**24 else errno.EIO
