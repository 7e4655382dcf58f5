"""What the import changes in the process. If it fails, it leaves the process as it was."""

from _torch_ipcrc_entry import say

from . import _install, _native, _ops
from ._compat import _checks, _versions
from ._compat._patches import Patches
from ._sharing import _exit, _queue_order, _stock_calls


def run() -> None:
    with Patches() as patches:
        _stock_calls.take_over(patches)
        _queue_order.keep_stream_order(patches)
        _ops.register(patches)
        _exit.linger_at_exit(patches)
        # Installing the allocator can't be undone, so it comes last.
        _install.at_import()
        patches.pop_all()
    # Some C++ checks are slow, and the tried versions pass them all.
    if not _versions.is_tried():
        for what, loss, failure in _native.compat_checks():
            if failure is not None:
                say(_checks.describe(what, loss, failure))
