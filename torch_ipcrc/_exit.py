"""Keeps a process that exits cleanly alive for a moment, until its messages are opened."""

import contextlib
from multiprocessing import parent_process, util

from . import _native
from ._settings import settings
from ._sharing import wait_until

# After a multiprocessing queue has joined its feeder thread (-5), which may still be sending.
_EXIT_PRIORITY = -50


def _linger() -> None:
    # A broken GPU has been reported to the program already, and nothing more will arrive from it.
    with contextlib.suppress(RuntimeError):
        wait_until(lambda: _native.unopened() == 0 and _native.marks_arrived(), settings().linger)
    # A child may end with os._exit(), which skips the handler that does this.
    if parent_process() is not None:
        _native.leave_folder()


def _register(_: object = None) -> None:
    util.Finalize(None, _linger, exitpriority=_EXIT_PRIORITY)


def linger_at_exit() -> None:
    """Through multiprocessing's finalizers, since its forked children skip ``atexit``."""
    _register()
    # A child starts by clearing the finalizers.
    util.register_after_fork(_linger, _register)
