"""Keeps a process that exits cleanly alive for a moment, until its messages are opened."""

import contextlib
import time
from multiprocessing import parent_process, util

from torch.utils.data import get_worker_info

from .. import _native
from .._compat._queues import Feeders
from .._settings import settings
from ._tickets import wait_until

# After a multiprocessing queue has joined its feeder thread (-5), which may still be sending.
_EXIT_PRIORITY = -50
# Seconds, for messages that the program is not expected to open.
_SHORT_PATIENCE = 0.1


def _patience() -> float:
    """How long somebody may yet come to open a message."""
    only_queues = _native.sent_only_into_queues()
    # Only the children could have read these queues, and they have been joined.
    if only_queues and parent_process() is None:
        return 0
    # A loader stops a worker only when it has read its last batch, and then waits for that exit.
    if get_worker_info() is not None or (only_queues and Feeders.wanted == 0):
        return min(_SHORT_PATIENCE, settings().linger)
    return settings().linger


def _linger() -> None:
    deadline = time.monotonic() + settings().linger
    # A broken GPU has been reported to the program already, and nothing more will arrive from it.
    with contextlib.suppress(RuntimeError):
        wait_until(lambda: _native.unopened() == 0, _patience())
        wait_until(_native.fences_passed, deadline - time.monotonic())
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
