"""Hooks where a ``Queue``, a ``Pool`` or an executor hands an object to its pickling thread."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import pool, queues
from typing import Any, NamedTuple, Protocol

from ._checks import check, expect_parameters, expect_uses
from ._patches import Patches

_LOSS = "what {} sends from a side stream may arrive before its values, as on stock"


class Order(Protocol):
    """The pickling thread enters it before it pickles the object, and leaves it afterwards."""

    def enter(self) -> None: ...
    def leave(self) -> None: ...


class Callbacks(NamedTuple):
    # Runs on the thread that hands an object over.
    order_for: Callable[[object], Order | None]
    # Runs once on each pickling thread.
    thread_started: Callable[[], None]


class Feeders:
    """The feeder threads that this process has started."""

    # Leaves out those whose queue has had cancel_join_thread(), which says that items may be lost.
    wanted = 0


os.register_at_fork(after_in_child=lambda: setattr(Feeders, "wanted", 0))


class _Ordered(NamedTuple):
    obj: object
    order: Order


class _Buffer(collections.deque[Any]):
    """A queue's ``put`` appends, and its feeder thread pickles each object before the next pop."""

    def __init__(self, callbacks: Callbacks, work_items: dict[int, Any] | None) -> None:
        super().__init__()
        self._order_for, self._thread_started = callbacks
        # An executor's thread puts its calls on the queue, so their order is in its work items.
        self._work_items = work_items
        self._entered: Order | None = None
        self._popped = False

    def append(self, obj: Any) -> None:
        if self._work_items is None:
            order = self._order_for(obj)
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
            self._thread_started()
        item = super().popleft()
        if type(item) is not _Ordered:
            return item
        self._entered = item.order
        item.order.enter()
        return item.obj


class _PoolTasks:
    """A pool's queue of task sequences, for the threads that submit."""

    def __init__(self, callbacks: Callbacks, queue: Any) -> None:
        self._order_for, self._queue = callbacks.order_for, queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, item: Any, *args: Any, **kwargs: Any) -> None:
        if item is not None and (order := self._order_for(item)) is not None:
            tasks, set_length = item
            item = _in_order(tasks, order), set_length
        self._queue.put(item, *args, **kwargs)


def _in_order(tasks: Iterable[Any], order: Order) -> Iterator[Any]:
    # Only while a task is pickled: ``tasks`` may run the program's generator, on its usual streams.
    for task in tasks:
        order.enter()
        try:
            yield task
        finally:
            order.leave()


@check("multiprocessing.Queue's buffer", _LOSS.format("a queue"))
def queue_buffer() -> None:
    kind: Any = queues.Queue
    expect_parameters(kind._start_thread, "self")
    expect_uses(kind._reset, "_buffer deque _joincancelled")
    expect_uses(kind._feed, "popleft")


@check("multiprocessing.Pool's tasks", _LOSS.format("a pool"))
def pool_tasks() -> None:
    kind: Any = pool.Pool
    expect_uses(kind._map_async, "_taskqueue put")
    expect_parameters(kind._handle_tasks, "taskqueue put outqueue pool cache")


@check("ProcessPoolExecutor's work items", _LOSS.format("an executor"))
def executor_items() -> None:
    from concurrent.futures import process

    expect_parameters(process._WorkItem.__init__, "self future fn args kwargs")
    expect_uses(process._CallItem.__init__, "work_id")
    expect_uses(process._SafeQueue.__init__, "pending_work_items")


def _hook_queues(patches: Patches, callbacks: Callbacks) -> None:
    kind: Any = queues.Queue
    stock_start, stock_cancel = kind._start_thread, kind.cancel_join_thread

    @functools.wraps(stock_start)
    def _start_thread(self: Any) -> None:
        # A subclass may have a buffer of its own, which drops or reorders.
        if type(self._buffer) is collections.deque and self._buffer.maxlen is None:
            of_executor = type(self).__module__ == "concurrent.futures.process"
            known = of_executor and executor_items.passes()
            self._buffer = _Buffer(callbacks, self.pending_work_items if known else None)
        stock_start(self)
        Feeders.wanted += isinstance(self._buffer, _Buffer) and not self._joincancelled

    @functools.wraps(stock_cancel)
    def cancel_join_thread(self: Any) -> None:
        Feeders.wanted -= isinstance(self._buffer, _Buffer) and not self._joincancelled
        stock_cancel(self)

    patches.set(kind, "_start_thread", _start_thread)
    patches.set(kind, "cancel_join_thread", cancel_join_thread)


def _after_init(patches: Patches, kind: Any, action: Callable[[Any], None]) -> None:
    stock = kind.__init__

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        action(self)

    patches.set(kind, "__init__", __init__)


def _hook_pool(callbacks: Callbacks, made: Any) -> None:
    def no_tasks() -> Iterator[Any]:
        """Runs on the pool's thread, which sends only to the pool's workers."""
        callbacks.thread_started()
        yield from ()

    if not isinstance(made, pool.ThreadPool):
        made._taskqueue.put((no_tasks(), None))
        made._taskqueue = _PoolTasks(callbacks, made._taskqueue)


def _hook_work_item(callbacks: Callbacks, item: Any) -> None:
    item._torch_ipcrc_order = callbacks.order_for((item.fn, item.args, item.kwargs))


def hook(patches: Patches, callbacks: Callbacks) -> None:
    if queue_buffer.passes():
        _hook_queues(patches, callbacks)
    if pool_tasks.passes():
        _after_init(patches, pool.Pool, functools.partial(_hook_pool, callbacks))
    # It can't be imported once the exit has begun, and then nobody can use it either.
    with contextlib.suppress(RuntimeError):
        from concurrent.futures import process

        if executor_items.passes():
            _after_init(patches, process._WorkItem, functools.partial(_hook_work_item, callbacks))
