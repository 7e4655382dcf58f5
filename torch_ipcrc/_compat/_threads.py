"""What other Python threads are doing, and whether this one can run a backward pass."""

import sys

import torch

from ._checks import check, expect, expect_uses

# A thread whose innermost frame is one of these is waiting in Python, and so is not inside an op.
_WAITS = {
    ("concurrent.futures.thread", "_worker"),
    ("threading", "_wait_for_tstate_lock"),
    ("threading", "join"),
    ("threading", "wait"),
}


@check("ThreadPoolExecutor's workers", "cublas.clear() can't reuse an idle worker's workspace")
def executor_worker() -> None:
    from concurrent.futures import thread

    # It must run each task in a frame of its own.
    expect_uses(thread._worker, "get run")


def waiting_threads() -> set[int]:
    known = executor_worker.passes()
    waits = _WAITS if known else {wait for wait in _WAITS if wait[0] == "threading"}
    return {
        thread
        for thread, frame in sys._current_frames().items()
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in waits
    }


@check("functorch's state", "cublas.clear() can't reuse the workspace of autograd's thread")
def functorch_state() -> None:
    active = torch._C._are_functorch_transforms_active()
    expect(isinstance(active, bool), f"it is {active!r}")


def may_be_in_transform() -> bool:
    return not functorch_state.passes() or torch._C._are_functorch_transforms_active()
