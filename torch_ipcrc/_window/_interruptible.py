"""Lets Ctrl-C end a wait inside NCCL or a store, neither of which looks at signals."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_Result = TypeVar("_Result")
_STEP = 0.1
# Called at intervals during a wait. It ends the wait by raising.
Watch = Callable[[], None]


def start(call: Callable[[], _Result]) -> "Future[_Result]":
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    # Not an executor's thread, which the interpreter would wait for at exit.
    threading.Thread(target=run, name="ipcrc-register", daemon=True).start()
    return future


def run(call: Callable[[], _Result], watch: Watch = lambda: None) -> _Result:
    """If ``watch`` or Ctrl-C ends the wait, the call goes on running on its thread."""
    future = start(call)
    while not wait([future], _STEP).done:
        watch()
    return future.result()
