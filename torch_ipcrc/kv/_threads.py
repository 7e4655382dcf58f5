"""The threads that write large ranges. All callers and tables share them.

So more callers only lengthen a queue. They add no buffers, and no threads to compete for the cores.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Each takes the GIL for a moment at every block. More of them only queue for it.
MAX_THREADS = 8
# The rest of the cores stay free for other callers, and for whatever makes the rows.
MAX_THREADS_PER_CALL = 4
# A call then goes to the back of the queue, so that a long one does not hold up the others.
_ITEMS_PER_TURN = 64

_calls: set[object] = set()


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Calls ``work`` on every item, on at most so many threads. With none, on the caller's.

    The first error stops the rest. No work goes on once this has returned or raised.
    """
    pending, call = iter(items), object()
    try:
        _calls.add(call)
        while turn := collections.deque(itertools.islice(pending, _ITEMS_PER_TURN)):
            share = -(-_pool_size() // max(len(_calls), 1))
            _take_turn(work, turn, min(threads, share, MAX_THREADS_PER_CALL, len(turn)))
    finally:
        _calls.discard(call)


def _take_turn(work: Callable[[T], object], turn: collections.deque[T], threads: int) -> None:
    errors: list[BaseException] = []

    def drain(at_work: threading.Lock) -> None:
        with at_work:
            try:
                for item in _taken(turn):
                    work(item)
            except BaseException as error:
                turn.clear()
                errors.append(error)

    # The futures can't say that all work is over: a submit() that raises may have queued its job.
    locks, helpers = [threading.Lock() for _ in range(threads)], []
    try:
        # It raises if the interpreter is exiting, or can start no more threads.
        with contextlib.suppress(RuntimeError):
            for lock in locks:
                helpers.append(_pool().submit(drain, lock))
        # One that ends has found the turn empty, so those still in the queue are not needed.
        concurrent.futures.wait(helpers, return_when=concurrent.futures.FIRST_COMPLETED)
        for item in _taken(turn):
            work(item)
    finally:
        turn.clear()
        for lock in locks:
            with lock:
                pass
        for helper in helpers:
            helper.cancel()
    if errors:
        raise errors[0]


def _taken(turn: collections.deque[T]) -> Iterator[T]:
    with contextlib.suppress(IndexError):
        while True:
            yield turn.popleft()


@functools.cache
def _pool_size() -> int:
    return min(len(os.sched_getaffinity(0)), MAX_THREADS)


@functools.cache
def _pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(_pool_size(), "ipcrc-kv")


def _forget_threads() -> None:
    _calls.clear()
    _pool_size.cache_clear()
    _pool.cache_clear()


os.register_at_fork(after_in_child=_forget_threads)
