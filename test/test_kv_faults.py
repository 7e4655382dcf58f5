"""A KVTensor after kills, and when disk, descriptors or addresses run out."""

import errno
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kv_tables import IMPORT, contents, is_locked, small_blocks, stamped, stamps  # noqa: F401
from peers import MIB, eventually

from torch_ipcrc.kv import KVTensor

ROWS, WIDTH = 20_000, 128

# Each stamp goes to every row: by a range from one thread, and by ids from another.
WRITER = """
    import itertools, threading
    def write(first, rows, by_ids):
        for stamp in itertools.count(first):
            values = stamped(stamp, len(rows), 128)
            if by_ids:
                for ids in (torch.randperm(len(rows)) + rows.start).chunk(16):
                    table.set_weights_and_ids(values[: len(ids)], ids)
            else:
                table.set_range(0, rows.start, len(rows), values)
            if stamp == first:
                table.flush()
            done[by_ids] = stamp
    done = {}
    for job in (first, range(18_000), False), (first, range(18_000, 20_000), True):
        threading.Thread(target=write, args=job).start()
"""


@pytest.mark.parametrize("stays_open", [False, True])
def test_a_killed_writer_tears_no_row_and_loses_no_finished_write(tmp_path, spawn, stays_open):
    delays, unfinished = random.Random(0), 0
    table = KVTensor(tmp_path, (ROWS, WIDTH), torch.int32, shards=3)
    for kill in range(1, 5):
        writer = spawn()
        writer.run(IMPORT, table=table, first=kill * 10**6)
        if not stays_open:
            table.close()
        writer.run(WRITER)
        eventually(lambda writer=writer: writer.get("len(done)") == 2)
        done = writer.get("done")
        time.sleep(delays.uniform(0, 0.03))
        writer.kill()

        table = table if stays_open else KVTensor(tmp_path)
        found = stamps(table.narrow(0, 0, ROWS))
        for by_ids, part in enumerate(found.split(18_000)):
            assert done[by_ids] <= part.min() and part.max() - part.min() <= 1
            unfinished += bool(part.max() > part.min())
        # Its locks died with it.
        table.set_range(0, 0, ROWS, stamped(0, ROWS, WIDTH))
    assert unfinished > 0, "no kill came in the middle of a write"


@pytest.mark.usefixtures("small_blocks")
def test_a_reader_killed_in_a_transaction_holds_nothing_back(tmp_path, spawn):
    table, reader = KVTensor(tmp_path, (64, 8), torch.int32, shards=1), spawn()
    source = """
        import threading
        def read():
            while True:
                table.get_weights_by_ids(torch.zeros(30_000, dtype=torch.int64))
        threading.Thread(target=read).start()
    """
    reader.run(source, table=table)

    def stopped_inside():
        reader.resume()
        time.sleep(0.001)
        reader.stop()
        return is_locked(table, 1, 1)

    eventually(stopped_inside)
    assert not table.narrow(0, 0, 64).any()
    reader.kill()
    for stamp in range(500):
        table.set_range(0, 0, 64, stamped(stamp, 64, 8))
    assert (tmp_path / "shard-0000.mdb").stat().st_size < 40 * os.sysconf("SC_PAGESIZE")


def test_a_forked_child_does_not_keep_its_killed_parents_locks(tmp_path, spawn):
    table, parent = KVTensor(tmp_path, (8, 2), torch.int32, shards=1), spawn()
    source = """
        (held := table._handle.writing(range(8))).__enter__()
        if (child := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
    """
    parent.run(source, table=table)
    child = parent.get("child")
    with ThreadPoolExecutor(1) as pool:
        try:
            os.kill(parent.pid, signal.SIGKILL)
            pool.submit(table.set_range, 0, 0, 8, stamped(1, 8, 2)).result(timeout=20)
        finally:
            os.kill(child, signal.SIGKILL)
    assert table.narrow(0, 0, 8).all()


@pytest.mark.parametrize("step", ["library", "_sync", "os.rename"])
def test_a_creation_that_was_killed_can_be_repeated(tmp_path, spawn, step):
    source = f"""
        from torch_ipcrc.kv import KVTensor, _folder
        _folder.{step} = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        KVTensor(path, (9, 9), shards=5)
    """
    with pytest.raises(EOFError):
        spawn().run(source, path=tmp_path)
    with pytest.raises(FileNotFoundError, match="no table here"):
        KVTensor(tmp_path)
    with KVTensor(tmp_path, (4, 2), shards=2) as table:
        assert not table.narrow(0, 0, 4).any()
    assert len(list(tmp_path.glob("*.mdb"))) == 2


FILL = """
    table = KVTensor(path + "/table", (2**15, 128), torch.int32, shards=2)
    table.set_range(0, 0, 4096, stamped(1, 4096, 128))
    table.flush()
    run_out()
    for write in (
        lambda: table.set_range(0, 4096, 28672, stamped(2, 28672, 128)),
        lambda: table.set_weights_and_ids(stamped(2, 14336, 128), range(4096, 2**15, 2)),
    ):
        try:
            write()
        except OSError as error:
            assert error.errno == expected and "Nothing stored is lost" in str(error), error
        else:
            raise AssertionError("it fitted")
    table.close()
    table = KVTensor(path + "/table")
    found = stamps(table.narrow(0, 0, 2**15))
    assert (found[:4096] == 1).all() and set(found[4096:].tolist()) <= {0, 2}
    make_room()
    table.set_range(0, 4096, 28672, stamped(2, 28672, 128))
    assert (table.narrow(0, 4096, 28672) == 2).all()
"""


def test_a_file_size_limit_raises_and_loses_nothing(tmp_path, spawn):
    source = """
    from resource import *
    run_out = lambda: setrlimit(RLIMIT_FSIZE, (3 * MIB, RLIM_INFINITY))
    make_room = lambda: setrlimit(RLIMIT_FSIZE, (RLIM_INFINITY, RLIM_INFINITY))
    """
    spawn().run(f"\n    {IMPORT}{source}{FILL}", path=str(tmp_path), expected=errno.EFBIG)


def test_a_full_disk_raises_and_loses_nothing(tmp_path, spawn):
    (peer := spawn()).run(IMPORT, path=str(tmp_path), expected=errno.ENOSPC)
    if not peer.get("enter_own_mounts() and mount(b'tmpfs', path, 'size=32m')"):
        pytest.skip("needs to mount a small file system in a namespace")
    source = """
    def run_out():
        with contextlib.suppress(OSError), open(path + "/junk", "wb") as junk:
            junk.write(bytes(2**25))
        os.truncate(path + "/junk", os.path.getsize(path + "/junk") - 50_000)
        try:
            KVTensor(path + "/another", (9, 9))
        except OSError as error:
            assert error.errno == expected, error
        assert os.listdir(path + "/another") == []
    make_room = lambda: os.remove(path + "/junk")
    """
    peer.run(source + FILL)


@pytest.mark.usefixtures("small_blocks")
def test_more_shards_than_descriptors_still_work(tmp_path, spawn):
    tables = [KVTensor(tmp_path / str(n), (4000, 8), torch.int32) for n in range(4)]
    source = f"""
        {IMPORT}; import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for stamp, table in enumerate(tables, 1):
            table.set_range(0, 0, 4000, stamped(stamp, 4000, 8))
        files = [open(os.devnull) for _ in range(20)]
        found = [stamps(table.narrow(0, 0, 4000)).unique().tolist() for table in tables]
    """
    (peer := spawn()).run(source, tables=tables)
    assert peer.get("found") == [[1], [2], [3], [4]]


def test_tables_that_many_threads_have_used_keep_few_descriptors(tmp_path, spawn):
    KVTensor(tmp_path, (16, 1), shards=1)
    source = f"""
        {IMPORT}; import resource, threading
        from concurrent.futures import ThreadPoolExecutor
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        tables, together = [KVTensor(path) for _ in range(4)], threading.Barrier(16)
        def write(table, row):
            table.set_range(0, row, 1, torch.ones(1, 1), progress=lambda *_: together.wait(20))
        with ThreadPoolExecutor(16) as pool:
            for table in tables:
                list(pool.map(write, [table] * 16, range(16)))
    """
    (peer := spawn()).run(source, path=tmp_path)
    assert peer.get("len(open_files(path / 'table.lock'))") == 4 + 256 // 16


def test_a_table_larger_than_the_free_addresses_still_works(tmp_path, spawn):
    rows = 128 * MIB // 512
    table = KVTensor(tmp_path, (2**40, WIDTH), torch.int32)
    source = f"""
        {IMPORT}; import resource
        table.set_range(0, 0, 1, stamped(1, 1, 128))
        table.close()
        table, values = KVTensor(table.path), stamped(1, 8192, 128)
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 96 * MIB, used + 96 * MIB))
        for start in range(0, rows, 8192):
            table.set_range(0, start, 8192, values)
        for start in range(0, rows, 8192):
            assert torch.equal(table.narrow(0, start, 8192), values)
    """
    spawn().run(source, table=table, rows=rows)
    assert table.get_weights_by_ids([0, rows - 1]).all()


def test_a_cold_look_up_leaves_room_under_a_limit_on_memory(tmp_path, spawn):
    with KVTensor(tmp_path, (2**17, 128), torch.int32) as table:
        table.copy_(stamped(1, 1, 128).expand(2**17, 128))
    source = f"""
        {IMPORT}; import resource
        for file in path.iterdir():
            with open(file) as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        table, ids = KVTensor(path), torch.arange(0, 2**17, 257)
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + room, used + room))
        assert table[ids].eq(1).all()
        bytearray(room // 3)
    """
    # Each ends just above a whole number of threads' stacks.
    for room in 16.75, 32.75, 40.75:
        spawn().run(source, path=tmp_path, room=int(room * MIB))


@pytest.mark.usefixtures("small_blocks")
def test_a_table_that_may_not_be_written_can_be_read(tmp_path, spawn):
    with KVTensor(tmp_path, (200, 8), torch.int32, shards=2) as table:
        table.set_range(0, 0, 200, stamped(4, 200, 8))
    for path in tmp_path.iterdir():
        path.chmod(0o444)
    before, peer = contents(tmp_path), spawn()
    # Root may write to any file, until it gives up its capabilities.
    source = f"""
        {IMPORT}; import ctypes
        from torch_ipcrc.kv._library import library; library()
        header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0
        table = KVTensor(path)
    """
    peer.run(source, path=tmp_path)
    assert peer.get("stamps(table.narrow(0, 0, 200)).unique().tolist()") == [4]
    with pytest.raises(PermissionError, match="can only be read"):
        peer.run("table.set_range(0, 0, 1, stamped(5, 1, 8))")
    peer.run("table.flush(); table.close()")
    assert contents(tmp_path) == before
