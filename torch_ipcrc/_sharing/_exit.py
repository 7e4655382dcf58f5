"""Keeps a process that exits cleanly alive for a moment, until its messages are opened."""

import contextlib
import time
from multiprocessing import parent_process

from torch.utils.data import get_worker_info

from .. import _native
from .._compat import _finalizers
from .._compat._patches import Patches
from .._compat._queues import Feeders
from .._settings import settings
from ._tickets import wait_until

# Seconds, for messages that the program is not expected to open.
_SHORT_PATIENCE = 0.1


def _patience() -> float:
    """Seconds to wait for the messages that are still unopened."""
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
    # A CUDA error has been raised in the program already, and no stream will finish after it.
    with contextlib.suppress(RuntimeError):
        wait_until(lambda: _native.unopened() == 0, _patience())
        wait_until(_native.fences_passed, deadline - time.monotonic())
    # A child may end with os._exit(), which skips the handler that does this.
    if parent_process() is not None:
        _native.leave_folder()


def linger_at_exit(patches: Patches) -> None:
    _finalizers.at_exit(patches, _linger)
