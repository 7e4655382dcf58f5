"""Queues, pools and executors pickle on threads of their own, and keep the caller's stream order."""

import contextlib
import functools
import queue
import types
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from multiprocessing import TimeoutError as PoolTimeout

import pytest
import torch
from peers import PATIENCE_S, context, filled, held, holds, run_python

from torch_ipcrc._sharing import _queue_order

pytestmark = pytest.mark.cuda
NOT_YET = queue.Empty, PoolTimeout, FutureTimeout


def holds_seven(nested):
    return holds(nested["deep"][0].tensor, 7)


def answer(inbox, outbox):
    while (nested := inbox.get()) is not None:
        outbox.put(holds_seven(nested))


def nest(tensor):
    return {"deep": [types.SimpleNamespace(tensor=tensor)]}


@contextlib.contextmanager
def through_queue(kind):
    inbox, outbox = kind(), context.Queue()
    reader = context.Process(target=answer, args=(inbox, outbox), daemon=True)
    reader.start()

    def send(tensor):
        inbox.put(nest(tensor))
        return functools.partial(outbox.get, True)

    yield send
    inbox.put(None)
    reader.join(PATIENCE_S)


@contextlib.contextmanager
def through_apply():
    with context.Pool(1) as pool:
        yield lambda tensor: pool.apply_async(holds_seven, [nest(tensor)]).get


@contextlib.contextmanager
def through_imap():
    with context.Pool(1) as pool:
        yield lambda tensor: pool.imap(holds_seven, iter([nest(tensor)])).next


@contextlib.contextmanager
def through_executor():
    with ProcessPoolExecutor(1, context) as executor:
        yield lambda tensor: executor.submit(holds_seven, nest(tensor)).result


WAYS = {
    "Queue": lambda: through_queue(context.Queue),
    "JoinableQueue": lambda: through_queue(context.JoinableQueue),
    "apply_async": through_apply,
    "imap": through_imap,
    "executor": through_executor,
}


def check_waits_for(stream, send, tensor, side):
    """Writes on `stream`, sends from `side`, and expects no answer until `stream` goes on."""
    assert send(tensor.fill_(7))(PATIENCE_S)
    tensor.fill_(0)
    torch.cuda.synchronize(tensor.device)
    with held(stream):
        with torch.cuda.stream(stream):
            tensor.fill_(7)
        with torch.cuda.stream(side), torch.cuda.device(0):
            result = send(tensor)
        with pytest.raises(NOT_YET):
            result(0.2)
    assert result(PATIENCE_S)


@pytest.mark.parametrize("way", WAYS)
def test_the_receiver_waits_for_the_stream_that_sent(way):
    side = torch.cuda.Stream()
    with WAYS[way]() as send:
        check_waits_for(side, send, filled(0, "cuda"), side)


def test_it_waits_for_a_stream_of_another_device_than_the_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    side = torch.cuda.Stream(1)
    with WAYS["Queue"]() as send:
        check_waits_for(side, send, filled(0, "cuda:1"), side)


@pytest.mark.standin
def test_it_still_waits_for_the_default_stream_as_on_stock():
    side, default, tensor = torch.cuda.Stream(), torch.cuda.default_stream(), filled(7, "cuda")
    with WAYS["Queue"]() as send:
        assert send(tensor)(PATIENCE_S)
        with held(default):
            with held(side), torch.cuda.stream(side):
                result = send(tensor)
            with pytest.raises(NOT_YET):
                result(0.2)
        assert result(PATIENCE_S)


def test_a_put_does_not_hold_up_the_default_stream():
    side, tensor, first = torch.cuda.Stream(), filled(7, "cuda"), context.Queue()
    with WAYS["Queue"]() as send:
        assert send(tensor)(PATIENCE_S)
        with held(side):
            with torch.cuda.stream(side):
                first.put(tensor)
            # Once it is in the pipe, it has been pickled.
            assert first._poll(PATIENCE_S) and torch.cuda.default_stream().query()
        assert holds(first.get(), 7)


def test_a_put_during_a_capture_or_just_before_one_breaks_nothing():
    side, graph, tensor = torch.cuda.Stream(), torch.cuda.CUDAGraph(), filled(7, "cuda")
    written = filled(0, "cuda")
    with WAYS["Queue"]() as send:
        assert send(tensor)(PATIENCE_S)
        with torch.cuda.stream(side):
            with held(side):
                before = send(tensor)
            graph.capture_begin()
            written.fill_(5)
            during = send(tensor)
            assert before(PATIENCE_S) and during(PATIENCE_S)
            graph.capture_end()
    graph.replay()
    assert holds(written, 5)


def test_nothing_is_recorded_for_plain_values_or_the_default_stream():
    side, tensor = torch.cuda.Stream(), filled(7, "cuda")
    with held(side), torch.cuda.stream(side):
        assert _queue_order._order_for(("step", 3, {"loss": torch.ones(1)})) is None
        assert _queue_order._order_for(("step", 3, {"loss": tensor})) is not None
    with held():
        assert _queue_order._order_for(tensor) is None


def test_a_put_makes_no_context():
    run_python(
        """
        from peers import *
        queue = context.Queue()
        for start in lambda: None, torch.cuda.init:
            start()
            queue.put(range(3))
            assert queue.get() == range(3) and contexts() == []
        """
    )


def test_an_executor_still_reports_what_cannot_be_pickled():
    side = torch.cuda.Stream()
    with ProcessPoolExecutor(1, context) as executor, held(side), torch.cuda.stream(side):
        error = executor.submit(print, (item for item in ())).exception(PATIENCE_S)
    assert "cannot pickle 'generator'" in str(error)
