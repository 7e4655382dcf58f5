"""The threads that write large ranges: one for each core, shared by all callers and tables.

So more callers only lengthen a queue. They add no buffers, and no threads to compete for the cores.
"""

import collections
import concurrent.futures
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

# The rest of the cores stay free for other callers, and for whatever makes the rows.
MAX_THREADS_PER_CALL = 4
# A call then goes to the back of the queue, so that a long one does not hold up the others.
_ITEMS_PER_TURN = 64


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Calls ``work`` on every item, on at most so many threads. With none, on the caller's.

    The first error stops the rest. No work goes on once this has returned or raised.
    """
    pending = iter(items)
    while turn := collections.deque(itertools.islice(pending, _ITEMS_PER_TURN)):
        helpers = []
        try:
            try:
                for _ in range(min(threads, MAX_THREADS_PER_CALL, len(turn))):
                    helpers.append(_pool().submit(_drain, work, turn))
            except RuntimeError:
                # The interpreter is exiting, or can start no more threads.
                pass
            if not helpers:
                _drain(work, turn)
            concurrent.futures.wait(helpers)
        except BaseException:
            turn.clear()
            concurrent.futures.wait([helper for helper in helpers if not helper.cancel()])
            raise
        for helper in helpers:
            helper.result()


def _drain(work: Callable[[T], object], turn: collections.deque[T]) -> None:
    try:
        while True:
            try:
                item = turn.popleft()
            except IndexError:
                return
            work(item)
    finally:
        turn.clear()


@functools.cache
def _pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)), "ipcrc-kv")


os.register_at_fork(after_in_child=_pool.cache_clear)
