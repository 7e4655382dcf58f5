"""Keeps stream order where the standard library pickles on a thread of its own.

A send is ordered after the current streams of the thread that pickles. For a ``Queue``, a ``Pool``
and a ``ProcessPoolExecutor`` that is not the thread that handed the object over. So a fence is
recorded on the streams of the thread that did, and the send uses that fence. The object itself is
not wrapped, so its pickle and the report of a failure stay as they are.
"""

from typing import TYPE_CHECKING

import torch

from .. import _native
from .._compat import _queues
from .._compat._patches import Patches

if TYPE_CHECKING:
    from .._native import StreamOrder

_HAS_CUDA = torch.version.cuda is not None


def _order_for(obj: object) -> "StreamOrder | None":
    # Never true in a forked child, where CUDA is out of bounds. Other back ends and tests put
    # functions of their own into torch.cuda, in builds without CUDA too.
    uses_cuda = _HAS_CUDA and torch.cuda.is_initialized()
    return _native.stream_order_for(obj) if uses_cuda else None


def keep_stream_order(patches: Patches) -> None:
    _queues.hook(patches, _queues.Callbacks(_order_for, _native.mark_queue_thread))
