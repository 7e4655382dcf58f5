"""Spreads one call's work over the cores that other calls leave idle."""

import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

MAX_THREADS_PER_CALL = 4

# One entry for each thread that is at work, in any table.
_working: set[object] = set()


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Calls ``work`` on every item, on the calling thread and at most ``threads - 1`` others.

    The first error stops the rest. No work goes on once this has returned or raised.
    """
    pending, mutex = iter(items), threading.Lock()
    stopped = False

    def drain(token: object) -> None:
        nonlocal stopped
        try:
            while not stopped:
                with mutex:
                    try:
                        item = next(pending)
                    except StopIteration:
                        return
                work(item)
        finally:
            stopped = True
            _working.discard(token)

    tokens, helpers = [object()], []
    try:
        _working.add(tokens[0])
        while len(tokens) < min(threads, MAX_THREADS_PER_CALL) and len(_working) < _cores():
            tokens.append(object())
            _working.add(tokens[-1])
            try:
                helpers.append(_pool().submit(drain, tokens[-1]))
            except RuntimeError:
                # The interpreter is exiting, or can start no more threads.
                break
        drain(tokens[0])
    finally:
        stopped = True
        helpers = [helper for helper in helpers if not helper.cancel()]
        concurrent.futures.wait(helpers)
        _working.difference_update(tokens)
    for helper in helpers:
        helper.result()


def _cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def _pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(_cores(), "ipcrc-kv")


os.register_at_fork(after_in_child=_pool.cache_clear)
os.register_at_fork(after_in_child=_working.clear)
