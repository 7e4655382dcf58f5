"""Keeps stream order where the standard library pickles on a thread of its own.

A send is ordered after the current streams of the thread that pickles. For a ``Queue``, a ``Pool``
and a ``ProcessPoolExecutor`` that is not the thread that handed the object over. So that thread's
place in its streams is recorded, and the pickling thread takes it on while it has the object. The
object itself is not wrapped, so its pickle and the report of a failure stay as they are.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import pool, queues
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _native

if TYPE_CHECKING:
    from .._native import StreamOrder

_HAS_CUDA = torch.version.cuda is not None


class Feeders:
    """The feeder threads that this process has started."""

    # But for those whose queue has had cancel_join_thread(), which says that its items may be lost.
    wanted = 0


os.register_at_fork(after_in_child=lambda: setattr(Feeders, "wanted", 0))


def _order_for(obj: object) -> "StreamOrder | None":
    # Never true in a forked child, where CUDA is out of bounds. Other back ends and tests put
    # functions of their own into torch.cuda, in builds without CUDA too.
    uses_cuda = _HAS_CUDA and torch.cuda.is_initialized()
    return _native.stream_order_for(obj) if uses_cuda else None


class _Ordered(NamedTuple):
    obj: object
    order: "StreamOrder"


class _Buffer(collections.deque[Any]):
    """A queue's ``put`` appends, and its feeder thread pickles each object before the next pop."""

    def __init__(self, work_items: dict[int, Any] | None) -> None:
        super().__init__()
        # Those of an executor, whose own thread puts them on its queue.
        self._work_items = work_items
        self._entered: StreamOrder | None = None
        self._popped = False

    def append(self, obj: Any) -> None:
        if self._work_items is None:
            order = _order_for(obj)
        else:
            work_item = self._work_items.get(getattr(obj, "work_id", -1))
            order = getattr(work_item, "_torch_ipcrc_order", None)
        super().append(obj if order is None else _Ordered(obj, order))

    def popleft(self) -> Any:
        if self._entered is not None:
            self._entered.leave()
            self._entered = None
        elif not self._popped:
            self._popped = True
            _native.mark_queue_thread()
        item = super().popleft()
        if type(item) is not _Ordered:
            return item
        self._entered = item.order
        item.order.enter()
        return item.obj


class _PoolTasks:
    """A pool's queue of task sequences, for the threads that submit."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, item: Any, *args: Any, **kwargs: Any) -> None:
        if item is not None and (order := _order_for(item)) is not None:
            tasks, set_length = item
            item = _in_order(tasks, order), set_length
        self._queue.put(item, *args, **kwargs)


def _in_order(tasks: Iterable[Any], order: "StreamOrder") -> Iterator[Any]:
    # Only while a task is pickled: ``tasks`` may run the program's generator, on its usual streams.
    for task in tasks:
        order.enter()
        try:
            yield task
        finally:
            order.leave()


def _hook_queues() -> None:
    kind: Any = queues.Queue
    stock_start, stock_cancel = kind._start_thread, kind.cancel_join_thread

    @functools.wraps(stock_start)
    def _start_thread(self: Any) -> None:
        # A subclass may have a buffer of its own, which drops or reorders.
        if type(self._buffer) is collections.deque and self._buffer.maxlen is None:
            of_executor = type(self).__module__ == "concurrent.futures.process"
            self._buffer = _Buffer(self.pending_work_items if of_executor else None)
        stock_start(self)
        Feeders.wanted += isinstance(self._buffer, _Buffer) and not self._joincancelled

    @functools.wraps(stock_cancel)
    def cancel_join_thread(self: Any) -> None:
        Feeders.wanted -= isinstance(self._buffer, _Buffer) and not self._joincancelled
        stock_cancel(self)

    kind._start_thread, kind.cancel_join_thread = _start_thread, cancel_join_thread


def _after_init(kind: Any, action: Callable[[Any], None]) -> None:
    stock = kind.__init__

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        action(self)

    kind.__init__ = __init__


def _no_tasks() -> Iterator[Any]:
    """Runs on a pool's thread, which sends only to the pool's workers."""
    _native.mark_queue_thread()
    yield from ()


def _hook_pool(made: Any) -> None:
    if not isinstance(made, pool.ThreadPool):
        made._taskqueue.put((_no_tasks(), None))
        made._taskqueue = _PoolTasks(made._taskqueue)


def _hook_work_item(item: Any) -> None:
    item._torch_ipcrc_order = _order_for((item.fn, item.args, item.kwargs))


def keep_stream_order() -> None:
    _hook_queues()
    _after_init(pool.Pool, _hook_pool)
    # It can't be imported once the exit has begun, and then nobody can use it either.
    with contextlib.suppress(RuntimeError):
        from concurrent.futures import process

        _after_init(process._WorkItem, _hook_work_item)
