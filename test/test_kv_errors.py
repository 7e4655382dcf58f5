"""What a KVTensor refuses. It says why, and changes nothing."""

import copy
import json
import os
import pickle
import shutil

import pytest
import torch
from expecttest import assert_expected_inline
from kv_tables import contents

from torch_ipcrc.kv import KVTensor


@pytest.fixture
def table(tmp_path):
    with KVTensor(tmp_path / "table", (10, 4), shards=2) as table:
        yield table.copy_(torch.ones(10, 4))


def refusals(folder, *calls):
    """One line for each call, all of which must raise and leave the folder as it was."""
    before, lines = contents(folder), []
    for call in calls:
        with pytest.raises(Exception) as caught:
            call()
        lines.append(f"{caught.typename}: {caught.value}".replace(str(folder), "FOLDER"))
    assert contents(folder) == before
    return "\n".join(lines)


def test_an_open_that_disagrees_with_the_table(table, tmp_path):
    found = refusals(
        tmp_path / "table",
        lambda: KVTensor(table.path, (11, 4)),
        lambda: KVTensor(table.path, dtype=torch.float16),
        lambda: KVTensor(table.path, (10, 4), shards=32),
    )
    assert_expected_inline(
        found,
        """\
ValueError: the table in FOLDER has shape=(10, 4), not (11, 4). Leave shape out to open it as it is, or use another folder.
ValueError: the table in FOLDER has dtype=torch.float32, not torch.float16. Leave dtype out to open it as it is, or use another folder.
ValueError: the table in FOLDER has shards=2, not 32. Leave shards out to open it as it is, or use another folder.""",
    )
    assert repr(KVTensor(table.path, torch.Size([10, 4]), torch.float32, 2)) == repr(table)


def test_a_table_that_cannot_be_created(tmp_path):
    path = tmp_path / "table"
    found = refusals(
        tmp_path,
        lambda: KVTensor(path),
        lambda: KVTensor(tmp_path),
        lambda: KVTensor("", (4, 4)),
        lambda: KVTensor(path, (4,)),
        lambda: KVTensor(path, (4.0, 4)),
        lambda: KVTensor(path, (-1, 4)),
        lambda: KVTensor(path, (4, 0)),
        lambda: KVTensor(path, (2**61, 4)),
        lambda: KVTensor(path, (4, 4), "float32"),
        lambda: KVTensor(path, (4, 4), shards=0),
    )
    assert_expected_inline(
        found,
        """\
FileNotFoundError: [Errno 2] there is no table here. Give a shape to create one: 'FOLDER/table'
FileNotFoundError: [Errno 2] there is no table here. Give a shape to create one: 'FOLDER'
ValueError: path must name a folder, and is empty.
ValueError: shape must be (rows, width), and is (4,).
TypeError: rows must be an int, and is 4.0.
ValueError: shape must have from 0 to 2**62 rows of 1 byte to 1 GiB, and is (-1, 4).
ValueError: shape must have from 0 to 2**62 rows of 1 byte to 1 GiB, and is (4, 0).
ValueError: shape must have under 2**63 elements, and is (2305843009213693952, 4).
TypeError: dtype must be one of torch's float64, float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int64, int32, int16, int8, uint64, uint32, uint16, uint8, bool, and is 'float32'.
ValueError: shards must be from 1 to 4096, and is 0.""",
    )


def test_rows_out_of_bounds_and_other_dimensions(table, tmp_path):
    two = torch.zeros(2, 4)
    found = refusals(
        tmp_path / "table",
        lambda: table.set_range(1, 0, 2, two),
        lambda: table.narrow(-1, 0, 2),
        lambda: table.set_range(0, 9, 2, two),
        lambda: table.narrow(0, -1, 1),
        lambda: table.narrow(0, 3, -1),
        lambda: table.narrow(0, 0.5, 1),
        lambda: table.for_checkpoint(5, 6),
        lambda: table.set_weights_and_ids(two, [0, 10]),
        lambda: table.get_weights_by_ids(torch.tensor([-1])),
        lambda: table.get_weights_by_ids(torch.tensor([1.0])),
        lambda: table.get_weights_by_ids(torch.tensor([True])),
        lambda: table.get_weights_by_ids(torch.tensor([[1]])),
        lambda: table.get_weights_by_ids([2**70]),
    )
    assert_expected_inline(
        found,
        """\
ValueError: dim must be 0, since a table is read and written by rows, and is 1.
ValueError: dim must be 0, since a table is read and written by rows, and is -1.
IndexError: start=9 and length=2 are out of bounds for a table of 10 rows. Neither may be negative, and their sum may not exceed the rows.
IndexError: start=-1 and length=1 are out of bounds for a table of 10 rows. Neither may be negative, and their sum may not exceed the rows.
IndexError: start=3 and length=-1 are out of bounds for a table of 10 rows. Neither may be negative, and their sum may not exceed the rows.
TypeError: start must be an int, and is 0.5.
IndexError: start=5 and length=6 are out of bounds for a table of 10 rows. Neither may be negative, and their sum may not exceed the rows.
IndexError: id 10 is out of bounds for a table of 10 rows. Ids count from 0.
IndexError: id -1 is out of bounds for a table of 10 rows. Ids count from 0.
TypeError: ids must be integers, and are torch.float32.
TypeError: ids must be integers, and are torch.bool.
ValueError: ids must have one dimension, and have 2. Flatten them.
TypeError: ids must be a tensor or a list of 64-bit ints: Overflow when unpacking long long.""",
    )


def test_values_that_do_not_fit(table, tmp_path):
    found = refusals(
        tmp_path / "table",
        lambda: table.set_range(0, 0, 2, torch.zeros(2, 5)),
        lambda: table.set_range(0, 0, 2, torch.zeros(8)),
        lambda: table.set_weights_and_ids(torch.zeros(3, 4), [0, 1]),
        lambda: table.set_range(0, 0, 1, torch.zeros(1, 4, dtype=torch.int32)),
        lambda: table.set_range(0, 0, 1, [[0.0] * 4]),
        lambda: table.set_range(0, 0, 1, torch.zeros(1, 4), progress="yes"),
    )
    assert_expected_inline(
        found,
        """\
ValueError: values must have shape (2, 4), a row of the table's width for each row written, and have (2, 5).
ValueError: values must have shape (2, 4), a row of the table's width for each row written, and have (8,).
ValueError: values must have shape (2, 4), a row of the table's width for each row written, and have (3, 4).
TypeError: values must have the table's dtype, torch.float32, and have torch.int32. Convert them with .to(torch.float32).
TypeError: values must be a tensor, not list.
TypeError: progress must be True or a function of (done, total), and is 'yes'.""",
    )
    for values in torch.zeros(10, 4, device="meta"), torch.zeros(10, 4).to_sparse(), table:
        with pytest.raises(TypeError, match="must be a dense tensor"):
            table.set_range(0, 0, 10, values)


def test_operations_that_would_act_on_a_copy(table, tmp_path):
    found = refusals(
        tmp_path / "table", lambda: table.zero_(), lambda: table[2:4], lambda: copy.deepcopy(table)
    )
    assert_expected_inline(
        found,
        """\
RuntimeError: a KVTensor's rows are on disk, so it does not support aten.zero_.default. Read rows with narrow() or get_weights_by_ids(), and use those.
RuntimeError: a KVTensor's rows are on disk, so it does not support aten.slice.Tensor. Read rows with narrow() or get_weights_by_ids(), and use those.
TypeError: a KVTensor can't be deep-copied, since the copy would write to the same rows. Copy its folder, or use copy.copy() to open the same one again.""",
    )
    assert copy.copy(table).narrow(0, 0, 10).all()


def test_use_after_close(table, tmp_path):
    part = table.for_checkpoint()
    table.close()
    table.close()
    found = refusals(
        tmp_path / "table",
        lambda: table.set_range(0, 0, 1, torch.zeros(1, 4)),
        lambda: table.narrow(0, 0, 0),
        lambda: table.set_weights_and_ids(torch.zeros(1, 4), [0]),
        lambda: table.get_weights_by_ids([0]),
        lambda: pickle.dumps(table),
        lambda: part.__create_write_items__("table", part),
        table.flush,
        table.__enter__,
    )
    assert set(found.splitlines()) == {"ValueError: the table in FOLDER is closed. Open it again."}


def test_a_folder_that_is_not_a_table(tmp_path):
    (tmp_path / "notes").write_text("mine")
    found = [
        refusals(
            tmp_path,
            lambda: KVTensor(tmp_path),
            lambda: KVTensor(tmp_path, (4, 4)),
            lambda: KVTensor(tmp_path / "notes", (4, 4)),
        )
    ]
    (tmp_path / "table.json").write_text("[]")
    found.append(refusals(tmp_path, lambda: KVTensor(tmp_path, (4, 4))))
    assert_expected_inline(
        "\n".join(found),
        """\
ValueError: FOLDER is not a table: it has files, and no table.json. Give the folder of a table, or a new or empty one.
ValueError: FOLDER is not a table: it has files, and no table.json. Give the folder of a table, or a new or empty one.
NotADirectoryError: [Errno 20] a table is a folder, not a file: 'FOLDER/notes'
ValueError: FOLDER is not a table: its table.json is damaged or is another program's. Give the folder of a table, or a new or empty one.""",
    )


def edit_manifest(**changes):
    def edit(folder):
        fields = json.loads((folder / "table.json").read_text())
        (folder / "table.json").write_text(json.dumps(fields | changes))

    return edit


def test_a_table_that_is_newer_or_damaged(table, tmp_path):
    table.close()
    found, folder = [], tmp_path / "copy"
    for damage in (
        edit_manifest(version=2, shape="anything"),
        edit_manifest(block_rows=0),
        lambda folder: (folder / "table.json").unlink(),
        lambda folder: (folder / "table.lock").unlink(),
        lambda folder: (folder / "shard-0001.mdb").unlink(),
        lambda folder: os.truncate(folder / "shard-0000.mdb", 8192),
    ):
        damage(shutil.copytree(table.path, folder))
        found.append(refusals(folder, lambda: KVTensor(folder, (10, 4))))
        shutil.rmtree(folder)
    assert_expected_inline(
        "\n".join(found),
        """\
ValueError: the table in FOLDER has format version 2, which is newer than the 1 that this torch_ipcrc reads. Upgrade torch_ipcrc.
OSError: the table is damaged: FOLDER/table.json lacks a field, or has one that is out of range. Restore it from a copy or a checkpoint.
ValueError: FOLDER is not a table: it has files, and no table.json. Give the folder of a table, or a new or empty one.
OSError: the table is damaged: FOLDER/table.lock is missing. Restore it from a copy or a checkpoint.
OSError: the table is damaged: FOLDER/shard-0001.mdb is missing. Restore it from a copy or a checkpoint.
OSError: the table is damaged: FOLDER/shard-0000.mdb has 8192 of its 12288 bytes. Restore it from a copy or a checkpoint.""",
    )


def test_a_shard_that_is_not_lmdbs(table, tmp_path):
    table.close()
    shard = tmp_path / "table/shard-0000.mdb"
    shard.write_bytes(b"?" * shard.stat().st_size)
    with pytest.raises(OSError, match=r"damaged: .*shard-0000\.mdb is not a sound LMDB file"):
        KVTensor(table.path).narrow(0, 0, 1)


def test_a_table_that_was_replaced_while_open_leaves_the_new_one_alone(tmp_path):
    old = KVTensor(tmp_path / "table", (4, 4), shards=1)
    shutil.rmtree(old.path)
    new = KVTensor(old.path, (4, 4), shards=1)
    with pytest.raises(FileNotFoundError, match="moved or deleted while it was open"):
        old.set_range(0, 0, 4, torch.ones(4, 4))
    old.close()
    assert not new.narrow(0, 0, 4).any()
