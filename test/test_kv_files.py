"""What a KVTensor does with its files: cut short, cold, oddly named, or about to be inherited."""

import os
import random
import re
import subprocess
from pathlib import Path

import lmdb
import pytest
import torch
from kv_tables import IMPORT, small_blocks, stamped  # noqa: F401

from torch_ipcrc.kv import KVTensor

PAGE = os.sysconf("SC_PAGESIZE")
# In a peer, so that a SIGBUS fails one test and not the run.
PREAMBLE = """
from kv_tables import *
from torch_ipcrc.kv import KVTensor
import pickle, pytest

def refuses_everything(table):
    before = contents(Path(table.path))
    for call in (
        lambda: table.narrow(0, 0, len(table)),
        lambda: table.get_weights_by_ids([0, len(table) - 1]),
        lambda: table.set_range(0, 0, 1, stamped(2, 1, table.shape[1])),
        lambda: pickle.dumps(table),
    ):
        with pytest.raises(OSError, match=r"damaged: .*shard-0000.mdb .*Restore it"):
            call()
    assert contents(Path(table.path)) == before
"""


@pytest.mark.parametrize("stays_open", [False, True])
def test_a_shard_that_is_cut_short_before_any_flush_is_an_error(tmp_path, run, stays_open):
    source = """
        table = KVTensor(path, (2000, 128), torch.int32, shards=1)
        for _ in range(3):
            table.set_range(0, 0, 2000, stamped(1, 2000, 128))
        shard = path / "shard-0000.mdb"
        whole = shard.read_bytes()
        for length in len(whole) - 1, len(whole) - page, len(whole) // 2, 2 * page, page + 9, 9, 0:
            if not stays_open:
                table = KVTensor(path)
            os.truncate(shard, length)
            refuses_everything(table)
            shard.write_bytes(whole)
            assert (table.narrow(0, 0, 2000) == 1).all()
    """
    run(source, path=tmp_path, page=PAGE, stays_open=stays_open)


def end_early(shard):
    """Has LMDB count pages that it never writes: it frees them in the transaction that took them."""
    with lmdb.open(str(shard), 2**28, subdir=False, lock=False, sync=False) as environment:
        for size in *[1] * 4, 300 * PAGE:
            with environment.begin(write=True) as txn:
                txn.put(b"a", bytes(size))
                txn.delete(b"a")
        assert (environment.info()["last_pgno"] + 1) * PAGE > shard.stat().st_size


def test_a_shard_that_lacks_only_free_pages_is_sound(tmp_path, run):
    table = KVTensor(tmp_path, (600, 128), torch.int32, shards=1)
    shard = tmp_path / "shard-0000.mdb"
    table.set_range(0, 0, 600, stamped(1, 600, 128))
    table.set_range(0, 0, 1, stamped(1, 1, 128))
    end_early(shard)
    whole = shard.read_bytes()
    assert (table.narrow(0, 0, 600) == 1).all()
    os.truncate(shard, len(whole) - PAGE)
    run("refuses_everything(KVTensor(path))", path=tmp_path)
    shard.write_bytes(whole)
    table.set_range(0, 300, 300, stamped(2, 300, 128))
    assert table.narrow(0, 0, 600).sum() == 900 * 128


def test_records_that_disagree_with_the_manifest_are_an_error(tmp_path):
    with KVTensor(tmp_path, (2**20, 128), torch.int32, shards=1) as table:
        table.set_range(0, 0, 257, stamped(1, 257, 128))
    manifest = tmp_path / "table.json"
    manifest.write_text(manifest.read_text().replace("int32", "int64"))
    for row in 0, 256:
        with pytest.raises(OSError, match=r"disagrees with table\.json"):
            KVTensor(tmp_path).get_weights_by_ids([row])


def bytes_read():
    return int(re.search(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[1])


def test_a_cold_look_up_reads_only_the_pages_of_its_rows(tmp_path):
    rows = 2**16
    values = torch.arange(rows, dtype=torch.int32)[:, None].expand(-1, 128)
    with KVTensor(tmp_path, values.shape, torch.int32, shards=4) as table:
        table.copy_(values)
    for path in tmp_path.glob("*.mdb"):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    ids = random.Random(0).sample(range(rows), 200)
    with KVTensor(tmp_path) as table:
        before = bytes_read()
        found = table.get_weights_by_ids(ids)
        read = bytes_read() - before
        assert torch.equal(found, values[ids]) and torch.equal(table.narrow(0, 0, rows), values)
    if read == 0:
        pytest.skip("the temporary folder is not on a disk")
    assert read <= 2 * PAGE * len(ids)


def test_a_reader_sees_later_writes_to_a_table_that_came_with_an_image(tmp_path, spawn):
    KVTensor(tmp_path / "lower", (4, 4), torch.int32, shards=1).copy_(stamped(1, 4, 4))
    for name in "upper", "work", "merged":
        (tmp_path / name).mkdir()
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    (peer := spawn()).run(IMPORT, path=tmp_path / "merged", layers=layers)
    if not peer.get("enter_own_mounts() and mount(b'overlay', path, layers)"):
        pytest.skip("needs to mount an overlay file system in a namespace")
    peer.run("reader = KVTensor(path); before = int(reader[0][0]); KVTensor(path)[0] = 2")
    assert peer.get("before, int(reader[0][0])") == (1, 2)


@pytest.mark.parametrize("name", [b"caf\xe9", "таблица 表".encode(), b" a\n%s'\"", b"x" * 255])
def test_any_name_of_a_folder_works(tmp_path, name):
    path = os.path.join(os.fsencode(tmp_path), name)
    with KVTensor(path, (4, 4), shards=1) as table:
        table.copy_(torch.ones(4, 4))
    table = KVTensor(Path(os.fsdecode(path)))
    assert table.narrow(0, 0, 4).all()
    os.truncate(os.path.join(path, b"shard-0000.mdb"), 2 * PAGE)
    with pytest.raises(OSError, match=re.escape(table.path)):
        table.narrow(0, 0, 4)


@pytest.mark.usefixtures("small_blocks")
def test_no_descriptor_is_inherited_by_a_program_or_kept_by_a_forked_child(tmp_path, run):
    table = KVTensor(tmp_path, (500, 16), torch.int32, shards=3).copy_(stamped(1, 500, 16))
    listing = subprocess.run(["ls", "-l", "/proc/self/fd"], close_fds=False, capture_output=True)
    assert b"/proc/" in listing.stdout and os.fsencode(tmp_path) not in listing.stdout
    source = """
        assert table.narrow(0, 0, 500).all() and len(open_files(table.path)) == 4
        assert table.copy_(stamped(2, 500, 16)) is table and len(open_files(table.path)) == 7
        if (child := os.fork()) == 0:
            os._exit(len(open_files(table.path)))
        assert os.waitpid(child, 0)[1] == 0
    """
    run(source, table=table)
