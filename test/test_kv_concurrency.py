"""A KVTensor under many threads and processes."""

import contextlib
import fcntl
import gc
import multiprocessing
import pickle
import shutil
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kv_tables import IMPORT, holding_bytes, is_locked, open_files, small_blocks, stamped, stamps  # noqa: F401
from peers import MIB, eventually, run_python

from torch_ipcrc.kv import KVTensor

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
ROWS, WIDTH = 1000, 16


@pytest.fixture
def table(tmp_path, small_blocks):  # noqa: F811
    with KVTensor(tmp_path / "table", (ROWS, WIDTH), torch.int32, shards=4) as table:
        yield table


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as pool:
        yield pool


@contextlib.contextmanager
def write_in_flight(table, pool):
    """Holds a write of ones to every row after its rows are stored, and before its call ends."""
    arrived, go = threading.Event(), threading.Event()

    def hold(done, total):
        arrived.set()
        go.wait()

    job = pool.submit(table.set_range, 0, 0, ROWS, stamped(1, ROWS, WIDTH), progress=hold)
    try:
        assert arrived.wait(20)
        yield
    finally:
        go.set()
        job.result()


@pytest.mark.no_standin("kernels")
def test_32_threads_load_a_table(tmp_path, pool, device):
    values, step = torch.rand(32 * 2500, 128, device=device), 2500
    with KVTensor(tmp_path, values.shape) as table:
        starts = range(0, len(values), step)
        list(pool.map(lambda at: table.set_range(0, at, step, values[at : at + step]), starts))
        got = list(pool.map(lambda at: table.narrow(0, at, step), starts))
    assert torch.equal(torch.cat(got), values.cpu())


def test_overlapping_writes_of_threads_and_processes_are_never_mixed(table, pool, spawn):
    peers = [spawn(), spawn()]
    for peer in peers:
        peer.run(IMPORT, table=table, ROWS=ROWS, WIDTH=WIDTH)
    writes = [
        "table.set_range(0, 0, ROWS, stamped(stamp, ROWS, WIDTH))",
        "table.set_weights_and_ids(stamped(stamp, ROWS, WIDTH), torch.randperm(ROWS))",
    ]
    for turn in range(1, 30):
        jobs = [pool.submit(p.run, writes[n], stamp=10 * turn + n) for n, p in enumerate(peers)]
        for n in range(2, 6):
            names = {**globals(), "table": table, "stamp": 10 * turn + n}
            jobs.append(pool.submit(exec, writes[n % 2], names))
        for job in jobs:
            job.result()
        (winner,) = stamps(table.narrow(0, 0, ROWS)).unique().tolist()
        assert winner // 10 == turn


def test_a_write_holds_up_only_the_writes_that_overlap_it(table, pool, spawn):
    peer = spawn()
    peer.run(IMPORT, table=table)
    with table._handle.writing(range(100, 200)):
        held = [
            pool.submit(table.set_range, 0, 199, 1, stamped(1, 1, WIDTH)),
            pool.submit(peer.run, "table.set_range(0, 0, 101, stamped(1, 101, 16))"),
        ]
        spawn().run(f"{IMPORT}; table.set_range(0, 200, 9, stamped(2, 9, 16))", table=table)
        table.set_range(0, 209, 9, stamped(2, 9, WIDTH))
        with pytest.raises(futures.TimeoutError):
            held[0].result(timeout=0.2)
        assert table.narrow(0, 0, ROWS).sum() == 2 * 18 * WIDTH
    for job in held:
        job.result()
    assert table.narrow(0, 0, ROWS).sum() == (2 * 18 + 102) * WIDTH


def test_a_threads_write_does_not_overtake_one_that_waits_for_its_rows(table, pool):
    def write_later(stamp, ids):
        done = pool.submit(table.set_weights_and_ids, stamped(stamp, len(ids), WIDTH), ids)
        assert not futures.wait([done], timeout=0.3).done
        return done

    def inside_the_write(*_):
        waiting.extend([write_later(2, [0, 500]), write_later(3, [500, 600])])
        table[400] = 4
        pool.submit(table.__setitem__, 700, 5).result(20)

    waiting = []
    table.set_range(0, 0, 1, stamped(1, 1, WIDTH), progress=inside_the_write)
    assert [done.result(20) for done in waiting] == [None, None]
    assert stamps(table[[0, 400, 500, 600, 700]]).tolist() == [2, 4, 3, 3, 5]


def test_closing_inside_a_write_does_not_wait_for_the_queue_behind_it(table, pool):
    def close(*_):
        for ids in [0, 500], [500, 600]:
            waiting.append(pool.submit(table.set_weights_and_ids, stamped(2, 2, WIDTH), ids))
            assert not futures.wait(waiting, timeout=0.3).done
        table.close()

    waiting = []
    table.set_range(0, 0, 1, stamped(1, 1, WIDTH), progress=close)
    assert [done.result(20) for done in waiting] == [None, None]


def test_readers_never_see_half_a_row(table, pool, spawn):
    writer = spawn()
    writer.run(IMPORT, table=table)
    source = """
        for stamp in range(1, 120):
            table.set_range(0, stamp, 800, stamped(stamp, 800, 16))
            table.set_weights_and_ids(stamped(stamp, 50, 16), torch.randint(1000, (50,)))
    """
    writing = pool.submit(writer.run, source)

    def read():
        seen = torch.zeros(ROWS, dtype=torch.int32)
        while not writing.done():
            for rows in table.narrow(0, 0, ROWS), table.get_weights_by_ids(torch.arange(ROWS)):
                assert (stamps(rows) >= seen).all()
                seen = stamps(rows)
        return seen.max()

    assert all(job.result() > 0 for job in [pool.submit(read) for _ in range(2)])
    writing.result()


@pytest.mark.parametrize("rows", [1, ROWS], ids=["of one shard", "of all shards"])
def test_a_new_reader_does_not_overtake_a_waiting_writer(table, pool, spawn, rows):
    writer = spawn()
    writer.run(IMPORT, table=table)
    with holding_bytes(table, fcntl.F_RDLCK, 1, 1):
        writing = pool.submit(writer.run, "table.set_range(0, 0, 1, stamped(6, 1, 16))")
        eventually(lambda: is_locked(table, 0, 1))
        reading = pool.submit(table.get_weights_by_ids, range(rows))
        assert not futures.wait([writing, reading], timeout=0.1).done
    assert stamps(reading.result())[0] == 6


def test_a_call_that_waits_lets_other_threads_read_and_write_other_shards(table, pool):
    with holding_bytes(table, fcntl.F_WRLCK, 0, 2):
        reading = pool.submit(table.narrow, 0, 0, ROWS)
        table.set_range(0, 32, 1, stamped(4, 1, WIDTH))
        assert stamps(table.narrow(0, 32, 1)) == 4
        assert not futures.wait([reading], timeout=0.1).done
    assert not reading.result()[:32].any()


def test_processes_that_create_one_table_at_once_all_get_it(tmp_path, pool, spawn):
    peers = [spawn() for _ in range(4)]
    for peer in peers:
        peer.run(IMPORT)
    source = "KVTensor(path, (4, 2), torch.int32, 8).set_range(0, n, 1, stamped(n + 1, 1, 2))"
    for turn in range(5):
        path = tmp_path / str(turn) / "table"
        for job in [pool.submit(p.run, source, path=path, n=n) for n, p in enumerate(peers)]:
            job.result()
        with KVTensor(path) as table:
            assert stamps(table.narrow(0, 0, 4)).tolist() == [1, 2, 3, 4]


def test_two_opens_in_one_process_share_rows_and_close_apart(table, tmp_path):
    (tmp_path / "link").symlink_to(table.path)
    with KVTensor(tmp_path / "link") as other:
        other.set_range(0, 0, 1, stamped(5, 1, WIDTH))
        assert stamps(table.narrow(0, 0, 1)) == 5
    assert other.closed and stamps(table.narrow(0, 0, 1)) == 5


def test_threads_open_and_close_one_folder_at_once(table, pool):
    table.set_range(0, 0, ROWS, stamped(3, ROWS, WIDTH))
    table.close()

    def visit(row):
        with KVTensor(table.path) as again:
            return int(stamps(again.narrow(0, row, 1)))

    assert set(pool.map(visit, range(300))) == {3}


@pytest.mark.parametrize("closed", [True, False])
def test_a_table_that_is_closed_or_dropped_keeps_no_file_open(tmp_path, closed):
    table = KVTensor(tmp_path, (10, 2), torch.int32, shards=2)
    table.set_range(0, 0, 10, stamped(1, 10, 2))
    assert open_files(tmp_path)
    gc.disable()
    try:
        if closed:
            table.close()
        else:
            del table
        assert open_files(tmp_path) == []
    finally:
        gc.enable()
    assert KVTensor(tmp_path).narrow(0, 0, 10).all()


def test_close_waits_for_a_call_in_flight(table, pool):
    with write_in_flight(table, pool):
        closing = pool.submit(table.close)
        eventually(lambda: table.closed)
        with pytest.raises(futures.TimeoutError):
            closing.result(timeout=0.1)
    closing.result()
    assert KVTensor(table.path).narrow(0, 0, ROWS).all()


def test_an_error_on_one_thread_stops_the_call_and_frees_its_rows(tmp_path):
    values, shard = stamped(1, 8 * MIB // 512, 128), tmp_path / "shard-0001.mdb"
    table = KVTensor(tmp_path, values.shape, torch.int32, shards=4)
    shard.rename(tmp_path / "aside")
    with pytest.raises(OSError, match=r"shard-0001\.mdb is missing"):
        table.copy_(values)
    assert not is_locked(table, 0, 0) and not shard.exists()
    (tmp_path / "aside").rename(shard)
    assert table.copy_(values).narrow(0, 0, len(table)).all()


def test_a_child_forked_in_the_middle_of_writes_uses_the_table(table, pool):
    stop = threading.Event()

    def write():
        while not stop.is_set():
            table.set_range(0, 0, 900, stamped(1, 900, WIDTH))

    def child(row):
        table.set_range(0, 0, 900, stamped(2, 900, WIDTH))
        table.set_range(0, row, 1, stamped(row, 1, WIDTH))
        table.close()
        assert stamps(KVTensor(table.path).narrow(0, 0, 900)).min() >= 1

    jobs = [pool.submit(write) for _ in range(2)]
    try:
        for row in range(900, 905):
            process = multiprocessing.get_context("fork").Process(target=child, args=(row,))
            process.start()
            process.join(30)
            process.kill()
            assert process.exitcode == 0
    finally:
        stop.set()
    for job in jobs:
        job.result()
    assert stamps(table.narrow(0, 900, 5)).tolist() == [900, 901, 902, 903, 904]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_data_loader_workers_read_the_table(table):
    table.set_range(0, 0, ROWS, torch.arange(ROWS, dtype=torch.int32)[:, None].expand(-1, WIDTH))
    loader = torch.utils.data.DataLoader(
        range(ROWS),
        batch_size=100,
        num_workers=2,
        multiprocessing_context="fork",
        collate_fn=lambda ids: stamps(table.get_weights_by_ids(ids)).tolist(),
    )
    assert [row for batch in loader for row in batch] == list(range(ROWS))


def test_unpickling_never_creates_a_table(table):
    pickled = pickle.dumps(table)
    assert repr(pickle.loads(pickled)) == repr(table)
    shutil.rmtree(table.path)
    with pytest.raises(FileNotFoundError, match="no table here"):
        pickle.loads(pickled)


def test_a_reader_follows_a_shard_that_another_process_has_grown(tmp_path, spawn):
    # With a limit on addresses, maps have little room to spare.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**46, 2**46))"
    reader, writer, rows = spawn(), spawn(), 24 * MIB // 512
    with KVTensor(tmp_path, (rows, 128), torch.int32, shards=1) as table:
        reader.run(f"{limit}; {IMPORT}; table.narrow(0, 0, 1)", table=table)
        writer.run(f"{limit}; {IMPORT}", table=table, rows=rows)
    writer.run("table.set_range(0, 0, rows, stamped(7, rows, 128))")
    assert reader.get("stamps(table.narrow(0, 0, len(table))).unique().tolist()") == [7]


def test_the_interpreter_exits_while_daemon_threads_and_exit_handlers_write(table):
    done = run_python(f"""
        import atexit, threading, time, torch, torch_ipcrc
        table = torch_ipcrc.KVTensor({table.path!r})
        values = torch.full((900, {WIDTH}), 9, dtype=torch.int32)
        # A write's one call of PyTorch's that releases the GIL. Any such call aborts if Python ends
        # its thread there.
        torch.Tensor.is_neg = lambda self: False
        atexit.register(table.set_range, 0, 900, 100, values[:100])
        def write():
            while True:
                table.set_range(0, 0, 900, values)
        threading.Thread(target=write, daemon=True).start()
        while not table.narrow(0, 0, 900).all():
            time.sleep(0.001)
    """)
    assert done.stderr == "" and (table.narrow(0, 0, ROWS) == 9).all()
