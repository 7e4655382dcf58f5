"""What this version stores must open in every later one. Never make test/data's table anew."""

import json
import pickle
import struct
import zipfile

import lmdb
import pytest
import torch
from kv_tables import small_blocks  # noqa: F401
from peers import ROOT

from torch_ipcrc.kv import KVTensor

SHAPE = (2**40, 16)
# Ranges over whole and part blocks, lone rows, rows over a dense record, and the last row.
WRITES = [range(5, 300), [400, 403, 2**33, 2**40 - 1], [17, 70]]


def values_of(number, ids):
    return (torch.tensor(ids)[:, None] % 199 + torch.arange(16) + 1000 * number).to(torch.int16)


def write_the_kept_table(path):
    with KVTensor(path, SHAPE, torch.int16, shards=3) as table:
        for number, ids in enumerate(WRITES):
            table.set_weights_and_ids(values_of(number, ids), ids)


EXPECTED = {
    row: values.tolist()
    for number, ids in enumerate(WRITES)
    for row, values in zip(ids, values_of(number, ids), strict=True)
}


@pytest.fixture(params=["kept", "new"])
def folder(request, tmp_path, small_blocks):  # noqa: F811
    if request.param == "new":
        write_the_kept_table(tmp_path)
    else:
        with zipfile.ZipFile(ROOT / "test/data/kv_tensor_v1.zip") as archive:
            archive.extractall(tmp_path)
    return tmp_path


def test_a_table_of_version_1_is_read_and_written(folder, monkeypatch):
    # Its blocks are as it says, not as those of a new table would be.
    monkeypatch.undo()
    with KVTensor(folder) as table:
        assert (table.shape, table.dtype, table.shards) == (SHAPE, torch.int16, 3)
        assert table.get_weights_by_ids(list(EXPECTED)).tolist() == list(EXPECTED.values())
        table.set_range(0, 299, 2, torch.ones(2, 16, dtype=torch.int16))
        expected = EXPECTED | {299: [1] * 16, 300: [1] * 16}
        assert table.narrow(0, 0, 500).tolist() == [expected.get(n, [0] * 16) for n in range(500)]


def test_what_a_pickle_or_a_checkpoint_names_is_still_there(folder):
    arguments = f"(V{folder}\n(I{SHAPE[0]}\nI16\ntctorch\nint16\nI3\ntR."
    table = pickle.loads(f"ctorch_ipcrc.kv._tensor\n_reopen\n{arguments}".encode())
    assert table[17].tolist() == EXPECTED[17]
    packed = pickle.loads(b"ctorch_ipcrc.kv\npacked_rows\n.")(
        3, torch.tensor([2]), torch.ones(1, 2)
    )
    assert torch.rand(3, 2).copy_(packed).tolist() == [[0, 0], [0, 0], [1, 1]]
    assert torch.rand(3, 1).copy_(packed.narrow(1, 1, 1)).tolist() == [[0], [0], [1]]
    assert pickle.dumps(packed, 0).startswith(b"ctorch_ipcrc.kv\npacked_rows\n")


def test_the_files_are_as_the_docs_say(folder):
    assert json.loads((folder / "table.json").read_text()) == {
        "format": "torch_ipcrc.KVTensor",
        "version": 1,
        "shape": list(SHAPE),
        "dtype": "int16",
        "shards": 3,
        "block_rows": 16,
        "stripe_blocks": 4,
    }
    shards, rows, kinds = sorted(folder.glob("shard-*.mdb")), {}, set()
    lengths = struct.unpack("<3Q", (folder / "table.lengths").read_bytes())
    assert list(lengths) == [path.stat().st_size for path in shards]
    for number, path in enumerate(shards):
        with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as environment:
            records = list(environment.begin().cursor())
        for key, value in records:
            kind, block = struct.unpack(">cQ", key)
            assert (block // 4 + block // 4 // 3) % 3 == number
            count = len(value) // 34
            slots = range(16) if kind == b"d" else struct.unpack(f"<{count}H", value[32 * count :])
            for index, slot in enumerate(slots):
                rows[16 * block + slot] = list(struct.unpack_from("<16h", value, 32 * index))
            kinds.add((block, kind))
    assert {row: values for row, values in rows.items() if any(values)} == EXPECTED
    assert {(1, b"d"), (1, b"s")} <= kinds


def test_the_files_are_of_lmdb_0_9_whatever_else_its_package_has(tmp_path):
    KVTensor(tmp_path, (1, 1), shards=1)
    magic_and_version = struct.unpack_from("<II", (tmp_path / "shard-0000.mdb").read_bytes(), 16)
    assert magic_and_version == (0xBEEFC0DE, 1)


@pytest.mark.parametrize("has_package", [False, True])
def test_an_lmdb_that_cannot_be_used_is_named_with_the_cure(tmp_path, spawn, has_package):
    (tmp_path / "lmdb").mkdir()
    (tmp_path / "lmdb/__init__.py").touch()
    hide = f"sys.path.insert(0, {str(tmp_path)!r})" if has_package else "sys.modules['lmdb'] = None"
    with pytest.raises(ImportError, match=r"KVTensor needs LMDB.*pip install"):
        spawn().run(f"{hide}; ipcrc.KVTensor(path, (1, 1))", path=tmp_path / "table")
    assert not (tmp_path / "table").exists()
