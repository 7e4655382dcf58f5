"""A KVTensor under Ctrl-C and other signals: no lock stays, and no wait is deaf."""

import fcntl

import pytest
import torch
from kv_tables import holding_bytes, is_locked, small_blocks, stamped, stamps  # noqa: F401
from peers import run_python

from torch_ipcrc.kv import KVTensor

PREAMBLE = """
from kv_tables import *
from torch_ipcrc.kv import KVTensor
import pytest, random
from concurrent.futures import ThreadPoolExecutor

def after(seconds, handler=signal.default_int_handler):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
"""


@pytest.fixture
def table(tmp_path, small_blocks):  # noqa: F811
    with KVTensor(tmp_path / "table", (1000, 16), torch.int32, shards=4) as table:
        yield table


def test_ctrl_c_at_any_moment_leaves_no_lock_while_its_traceback_lives(table, run):
    source = """
        ones, ids, delays, kept = stamped(1, 200, 16), torch.arange(0, 1000, 5), random.Random(0), []
        calls = [
            lambda: table.set_range(0, 5, 2, ones[:2]),
            lambda: table.set_range(0, 5, 200, ones[:1].expand(200, 16), progress=lambda *_: None),
            lambda: table.set_weights_and_ids(ones, ids),
            lambda: table.get_weights_by_ids(ids),
            lambda: table.index_add_(0, ids, ones, alpha=0),
            lambda: table.narrow(0, 0, 1000),
            lambda: KVTensor(table.path).narrow(0, 0, 1),
        ]
        for call in calls * 100:
            try:
                after(delays.uniform(1e-5, 3e-4))
                # Python drops an interrupt that comes while it runs a weak reference's callback.
                while True:
                    call()
                    if not signal.getitimer(signal.ITIMER_REAL)[0]:
                        after(1e-4)
            except KeyboardInterrupt as error:
                signal.setitimer(signal.ITIMER_REAL, 0)
                kept.append(error)
                assert not is_locked(table, 0, 0)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(table.close).result(20)
    """
    run(source, table=table)
    assert set(stamps(table.narrow(0, 0, 1000)).tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("byte", "kind", "call"),
    [
        (8192 + 7, fcntl.F_WRLCK, "table.set_range(0, 0, 1000, stamped(1, 1000, 16))"),
        (5, fcntl.F_RDLCK, "table.set_range(0, 0, 1000, stamped(1, 1000, 16))"),
        (5, fcntl.F_WRLCK, "table.get_weights_by_ids(range(1000))"),
    ],
    ids=["rows", "a shard that is read", "a shard that is written"],
)
def test_ctrl_c_ends_a_wait_for_another_process(table, spawn, byte, kind, call):
    peer = spawn()
    peer.run(PREAMBLE, table=table)
    with holding_bytes(table, kind, byte, 1):
        peer.run(f"with pytest.raises(KeyboardInterrupt) as kept: after(0.05); {call}")
    assert not is_locked(table, 0, 0)
    peer.run(call)


def test_a_wait_goes_on_after_a_handler_that_returns(table, run):
    source = """
        with contextlib.ExitStack() as stack:
            stack.enter_context(holding_bytes(table, fcntl.F_WRLCK, 5, 1))
            after(0.05, lambda *_: stack.close())
            table.set_range(0, 0, 1000, stamped(3, 1000, 16))
    """
    run(source, table=table)
    assert (table.narrow(0, 0, 1000) == 3).all()


def test_ctrl_c_ends_a_long_write_before_its_end(tmp_path, run):
    table = KVTensor(tmp_path, (2**19, 1), torch.int32, shards=2)
    source = """
        ids, ones = torch.arange(0, 2**19, 4), stamped(1, 2**17, 1)
        def stop_once_begun(*_):
            if table.narrow(0, 0, 1).item():
                raise KeyboardInterrupt
            after(1e-4, stop_once_begun)
        with pytest.raises(KeyboardInterrupt):
            after(1e-4, stop_once_begun)
            table.set_weights_and_ids(ones, ids)
    """
    run(source, table=table)
    assert table.get_weights_by_ids([0, 2**19 - 4]).flatten().tolist() == [1, 0]


def test_code_that_runs_inside_a_write_may_do_all_but_write_those_rows(table):
    def inside(*_):
        for same in table, KVTensor(table.path):
            with pytest.raises(RuntimeError, match="the call around it is writing"):
                same.set_range(0, 9, 2, stamped(2, 2, 16))
        table.set_range(0, 10, 1, table.narrow(0, 0, 1) + 1)
        table.flush()
        table.close()

    table.set_range(0, 0, 10, stamped(1, 10, 16), progress=inside)
    assert stamps(KVTensor(table.path).narrow(0, 8, 4)).tolist() == [1, 1, 2, 0]


def test_closing_inside_a_write_does_not_wait_for_a_thread_that_needs_its_rows(table, run):
    source = """
        def close(*_):
            jobs.append(pool.submit(table.set_range, 0, 5, 1, stamped(2, 1, 16)))
            # Its call has begun once it has a descriptor of its own.
            while len(open_files(f"{table.path}/table.lock")) < 2:
                time.sleep(0.001)
            after(5)
            table.close()
            after(0)
        jobs = []
        with ThreadPoolExecutor(1) as pool:
            table.set_range(0, 0, 10, stamped(1, 10, 16), progress=close)
        jobs[0].result()
    """
    run(source, table=table)
    assert stamps(table.narrow(0, 4, 2)).tolist() == [1, 2]


def test_closing_at_exit_does_not_wait_for_a_daemon_thread(table):
    source = f"""
        import torch
        import os, signal, threading
        from torch_ipcrc.kv import KVTensor
        table, inside = KVTensor({table.path!r}), threading.Barrier(2)
        # A thread that ran a function of this module would keep its globals alive.
        stay = eval("lambda *_: (inside.wait(), inside.wait())", dict(inside=inside))
        arguments = 0, 0, 1, table.narrow(0, 0, 1)
        threading.Thread(None, table.set_range, None, arguments, dict(progress=stay), daemon=True).start()
        inside.wait()
        def batches(table, write=os.write):
            try:
                yield
            finally:
                table.close()
                write(1, b"closed")
        next(unfinished := batches(table))
        signal.alarm(20)
    """
    assert run_python(source).stdout == "closed"


def test_an_interrupted_creation_can_be_repeated_at_once(tmp_path, run):
    source = """
        from torch_ipcrc.kv import _folder
        sync, _folder._sync = _folder._sync, lambda _: signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt) as kept:
            KVTensor(path, (4, 4), shards=2)
        _folder._sync = sync
        KVTensor(path, (5, 5), shards=1)
    """
    run(source, path=tmp_path)
    assert KVTensor(tmp_path).shape == (5, 5)
