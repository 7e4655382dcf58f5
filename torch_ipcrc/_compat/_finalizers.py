"""The exit handlers of multiprocessing, whose forked children skip those of ``atexit``."""

from collections.abc import Callable
from multiprocessing import util

from ._checks import check, expect_parameters
from ._patches import Patches

# After a multiprocessing queue has joined its feeder thread (-5), which may still be sending.
_EXIT_PRIORITY = -50
_handlers: list["_Handler"] = []


@check("multiprocessing's finalizers", "an exit does not wait for its messages to be opened")
def finalizers() -> None:
    expect_parameters(util.Finalize.__init__, "self obj callback args kwargs exitpriority", True)
    expect_parameters(util.register_after_fork, "obj func")


class _Handler:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self.register()
        # A child starts by clearing the finalizers. This keeps only a weak reference to us.
        util.register_after_fork(self, _Handler.register)

    def register(self) -> None:
        self.finalizer = util.Finalize(None, self._callback, exitpriority=_EXIT_PRIORITY)


def at_exit(patches: Patches, callback: Callable[[], None]) -> None:
    """In this process, and in each child that multiprocessing forks from it."""
    if finalizers.passes():
        _handlers.append(_Handler(callback))
        patches.callback(lambda: _handlers.pop().finalizer.cancel())
