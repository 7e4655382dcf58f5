"""A CUDA allocator whose tensors are reference-counted across processes.

Importing it is the whole installation: stock calls such as ``torch.multiprocessing`` queues then
go through it. The names here are for programs that want more control.
"""

import sys as _sys

# `python -m torch_ipcrc` runs this file first, and these must work where the rest of it can't.
if _sys.argv[:2] in (["-m", "doctor"], ["-m", "--help"], ["-m", "-h"]) and (
    _sys.orig_argv[-len(_sys.argv)].removeprefix("-m") == __name__
):
    from ._cli import main as _main

    _main()

from . import _startup, cublas, pinned
from ._errors import (
    BadMessageError,
    IncompleteUpdateError,
    IpcError,
    PeerGoneError,
    PeerTimeoutError,
    StaleMessageError,
)
from ._install import allocator, install, is_installed
from ._memory import SharedBlock, collect, empty, empty_cache, holders, ref_count, stats
from ._sharing import (
    Publication,
    PublicationRecord,
    Ticket,
    attach,
    drain,
    publications,
    publish,
    receive,
    register,
    revoke_unopened,
    share,
)
from ._sleep import Region, backup_of, drop_backups, region, regions, sleep, wake
from ._window import Window
from .kv import KVTensor

__version__ = "0.1.0"

__all__ = [
    "BadMessageError",
    "IncompleteUpdateError",
    "IpcError",
    "KVTensor",
    "PeerGoneError",
    "PeerTimeoutError",
    "Publication",
    "PublicationRecord",
    "Region",
    "SharedBlock",
    "StaleMessageError",
    "Ticket",
    "Window",
    "allocator",
    "attach",
    "backup_of",
    "collect",
    "cublas",
    "drain",
    "drop_backups",
    "empty",
    "empty_cache",
    "holders",
    "install",
    "is_installed",
    "pinned",
    "publications",
    "publish",
    "receive",
    "ref_count",
    "region",
    "regions",
    "register",
    "revoke_unopened",
    "share",
    "sleep",
    "stats",
    "wake",
]

_startup.run()
