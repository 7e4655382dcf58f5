"""Programs that send no tensor find multiprocessing's queues as they were."""

import collections
from multiprocessing import queues

import torch
from peers import PATIENCE_S, context


def test_a_subclass_keeps_a_buffer_of_its_own():
    class Doubling(collections.deque):
        def append(self, item):
            super().append(2 * item if isinstance(item, int) else item)

    class Queue(queues.Queue):
        def _reset(self, after_fork=False):
            super()._reset(after_fork)
            self._buffer = Doubling()

    queue = Queue(ctx=context)
    queue.put(21)
    assert queue.get(timeout=PATIENCE_S) == 42


def test_a_subclass_may_have_an_attribute_that_an_executors_queue_has():
    class Queue(queues.Queue):
        pending_work_items = 0

    queue = Queue(ctx=context)
    queue.put("task")
    assert queue.get(timeout=PATIENCE_S) == "task"


def test_a_put_works_while_a_program_pretends_to_have_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    queue = context.Queue()
    queue.put(range(3))
    assert queue.get(timeout=PATIENCE_S) == range(3)
