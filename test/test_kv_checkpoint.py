"""torch.distributed.checkpoint saves and loads a KVTensor."""

import itertools
import pickle
import random
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from kv_tables import contents, disk_bytes, noise, same_bits, small_blocks  # noqa: F401
from peers import MIB
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from torch_ipcrc.kv import KVTensor, _chunks, _layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
SHAPE = (1000, 8)


@pytest.fixture
def small_chunks(monkeypatch, small_blocks):  # noqa: F811
    monkeypatch.setattr(_chunks, "CHUNK_BYTES", 128 * 32)
    monkeypatch.setattr(_chunks, "GAP_BYTES", 40 * 32)


@pytest.fixture
def new(tmp_path):
    """Makes tables: empty, or with these rows."""
    names = itertools.count()

    def make(values=None, shape=SHAPE, dtype=torch.float32):
        if values is None:
            return KVTensor(tmp_path / f"table{next(names)}", shape, dtype, shards=3)
        return make(shape=values.shape, dtype=values.dtype).copy_(values)

    return make


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "checkpoint"


def whole(table):
    return table.narrow(0, 0, len(table))


def chunks(saved):
    return dcp.FileSystemReader(saved).read_metadata().state_dict_metadata["table"].chunks


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_a_checkpoint_of_many_chunks_loads_into_a_table_or_a_tensor(new, saved, dtype, threads):
    values = noise(*SHAPE, dtype)
    writer = dcp.FileSystemWriter(saved, thread_count=threads)
    dcp.save({"table": new(values), "step": 3}, storage_writer=writer)
    assert len(chunks(saved)) >= 2

    table, tensor = new(dtype=dtype), torch.zeros(SHAPE, dtype=dtype)
    state = {"table": table, "step": 0}
    dcp.load(state, checkpoint_id=saved)
    dcp.load({"table": tensor}, checkpoint_id=saved)
    assert state["table"] is table and state["step"] == 3
    assert same_bits(whole(table), values) and same_bits(tensor, values)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.no_standin("kernels")
def test_a_tensors_checkpoint_loads_into_a_table_of_another_dtype(new, saved, device):
    values = torch.rand(8, 1000, device=device).T
    dcp.save({"table": values}, checkpoint_id=saved)
    table = new(dtype=torch.float16)
    dcp.load({"table": table}, checkpoint_id=saved)
    assert torch.equal(whole(table), values.half().cpu())


@pytest.mark.no_standin("kernels")
def test_a_table_in_a_module_is_saved_and_loaded_with_it(new, saved, device):
    values = torch.rand(SHAPE)
    source, target = module_with(new(values), device), module_with(new(), device)
    dcp.save({"model": source}, checkpoint_id=saved)
    dcp.load({"model": target}, checkpoint_id=saved)
    assert torch.equal(whole(target.table), values) and torch.equal(target.weight, source.weight)


@pytest.mark.usefixtures("small_chunks")
def test_a_load_replaces_every_row_even_with_unwritten_ones(new, saved):
    source, ids = new(), [3, 4, 30, 333, 500, 999]
    source.set_weights_and_ids(torch.rand(6, 8), ids)
    source.set_range(0, 600, 100, torch.full((100, 8), -0.0))
    dcp.save({"table": source}, checkpoint_id=saved)
    for target in new(torch.rand(SHAPE)), torch.rand(SHAPE):
        dcp.load({"table": target}, checkpoint_id=saved)
        assert same_bits(whole(target), whole(source))


@pytest.mark.parametrize("dtype", _layout.DTYPES.values(), ids=str)
def test_zero_rows_of_a_tensor_take_no_disk_in_any_dtype(new, saved, tmp_path, dtype):
    few, none = (torch.zeros(4000, 64 * dtype.itemsize, dtype=torch.uint8) for _ in range(2))
    few[::500] = 1
    tensors = {"few": few.view(dtype), "none": none.view(dtype)}
    tables = {name: new(shape=(4000, 64), dtype=dtype) for name in tensors}
    dcp.save(tensors, checkpoint_id=saved)
    dcp.load(tables, checkpoint_id=saved)
    assert all(same_bits(whole(tables[name]), tensors[name]) for name in tensors)
    assert disk_bytes(tmp_path / "table0") - disk_bytes(tmp_path / "table1") < few.nbytes / 4


def test_a_table_of_2_to_the_40_rows_stays_small(new, saved, tmp_path):
    shape, ids, values = (2**40, 128), [0, 1500, 2**20, 2**39 + 5, 2**40 - 2], torch.rand(5, 128)
    source, target = new(shape=shape), new(shape=shape)
    source.set_weights_and_ids(values, ids)
    target.set_weights_and_ids(values, [7, 2**20 + 1, 2**30, 2**39, 2**40 - 1])
    dcp.save({"table": source}, checkpoint_id=saved)
    dcp.load({"table": target}, checkpoint_id=saved)
    assert torch.equal(target.get_weights_by_ids(ids), values)
    assert not target.get_weights_by_ids([7, 2**20 + 1, 2**30, 2**39, 2**40 - 1]).any()
    assert disk_bytes(saved) < MIB and disk_bytes(tmp_path / "table1") < MIB / 4


def test_scattered_rows_of_a_large_table_take_little_more_than_their_size(new, saved):
    shape, values = (2**30, 32), torch.rand(2000, 32)
    ids = random.Random(0).sample(range(2**30), 2000)
    source, target = new(shape=shape), new(shape=shape)
    source[ids], target[[5, ids[0] + 1]] = values, 1
    dcp.save({"table": source}, checkpoint_id=saved)
    dcp.load({"table": target}, checkpoint_id=saved)
    assert len(chunks(saved)) == 1 and disk_bytes(saved) < 1.2 * values.nbytes
    assert torch.equal(target[ids], values) and not target[[5, ids[0] + 1]].any()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e5m2, torch.uint16], ids=str)
def test_packed_rows_load_into_a_table_a_part_of_one_or_a_tensor(new, saved, tmp_path, dtype):
    source, ids, reports = new(dtype=dtype), random.Random(0).sample(range(1000), 200), []
    source[ids] = noise(200, 8, dtype)
    source.set_range(0, 400, 300, noise(300, 8, dtype))
    part = source.for_checkpoint(packed=True, progress=lambda *report: reports.append(report))
    dcp.save({"table": part}, checkpoint_id=saved)
    assert len(chunks(saved)) > 1 and reports[-1] == (1000, 1000)

    old = noise(*SHAPE, dtype, seed=1)
    table, some, tensor = new(old), new(old), old.clone()
    for target in table, some.for_checkpoint(33, 900), tensor:
        dcp.load({"table": target}, checkpoint_id=saved)
    dcp_to_torch_save(saved, tmp_path / "plain.pt")
    for found in whole(table), tensor, torch.load(tmp_path / "plain.pt")["table"]:
        assert same_bits(found, whole(source))
    old[33:933] = source.narrow(0, 33, 900)
    assert same_bits(whole(some), old)


@pytest.mark.usefixtures("small_blocks")
def test_a_load_of_packed_rows_that_fails_leaves_each_row_old_or_new(new, saved, tmp_path):
    source, path = new(), new(torch.ones(SHAPE)).path
    source[range(0, 1000, 3)] = 2
    dcp.save({"table": source.for_checkpoint(packed=True)}, checkpoint_id=saved)
    target, shard = KVTensor(path), tmp_path / "table1/shard-0002.mdb"
    shard.rename(tmp_path / "aside")
    with pytest.raises(dcp.CheckpointException, match="is missing"):
        dcp.load({"table": target}, checkpoint_id=saved)
    (tmp_path / "aside").rename(shard)
    is_old, is_new = whole(target) == 1, whole(target) == whole(source)
    assert is_old.any() and is_new.any() and (is_old | is_new).all()


def test_unless_it_is_packed_a_checkpoint_is_small_and_does_not_name_this_package(new, saved):
    small, large = new(shape=(2**16, 32)), new(shape=(2**30, 32))
    small[range(0, 2**16, 3000)], large[range(0, 2**30, 2**25)] = 1, 1
    dcp.save({"table": small, "large": large.for_checkpoint(packed=False)}, checkpoint_id=saved)
    assert disk_bytes(saved) < 4096 * (22 + 32)
    assert not any(b"torch_ipcrc" in data for data in contents(saved).values())
    tensor = torch.rand(small.shape)
    dcp.load({"table": tensor}, checkpoint_id=saved)
    assert torch.equal(tensor, whole(small))


def module_with(table, device="cpu"):
    module = torch.nn.Linear(2, 2, device=device)
    module.register_buffer("table", table)
    return module


def test_a_state_dict_from_torch_save_loads_into_the_same_table_or_another(new, tmp_path):
    shape, ids, values = (2**40, 8), [3, 4, 2**39], torch.rand(3, 8)
    source, other = new(shape=shape), new(shape=shape)
    source[ids], other[[5, 2**30]] = values, 1
    torch.save(module_with(source).state_dict(), tmp_path / "model.pt")
    for table in source, other:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            module_with(table).load_state_dict(torch.load(tmp_path / "model.pt"))
        assert torch.equal(table[ids], values) and not table[[5, 2**30]].any()


def test_a_state_dict_from_torch_save_says_that_it_has_no_rows(new, tmp_path):
    table = new()
    torch.save(module_with(table).state_dict(), tmp_path / "model.pt")
    table[7] = 1
    with pytest.warns(UserWarning, match="written since .* torch.save stores only a table's path"):
        module_with(table).load_state_dict(torch.load(tmp_path / "model.pt"))
    with pytest.raises(ValueError, match="shape and dtype must agree"):
        new(dtype=torch.int8).copy_(table)
    shutil.rmtree(table.path)
    with pytest.raises(FileNotFoundError, match="store only a table's path"):
        torch.load(tmp_path / "model.pt")


def test_a_table_that_was_made_again_is_not_taken_for_the_saved_one(tmp_path):
    def make(value):
        shutil.rmtree(tmp_path / "table", ignore_errors=True)
        with KVTensor(tmp_path / "table", (8, 4)) as table:
            table[0] = value
            return pickle.dumps(table), torch.save(table, tmp_path / f"{value}.pt")

    pickled, _ = make(1)
    make(2)
    with pytest.warns(UserWarning, match="folder has been replaced"):
        torch.load(tmp_path / "1.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        table, unpickled = torch.load(tmp_path / "2.pt"), pickle.loads(pickled)
    with pytest.warns(UserWarning, match="folder has been replaced"):
        table.copy_(unpickled)


@pytest.mark.filterwarnings("error")
def test_a_table_that_was_unpickled_to_be_written_is_not_taken_for_a_state_dict(new):
    received, other = pickle.loads(pickle.dumps(new())), new()
    received[7] = 1
    other.copy_(received)
    assert other[7].eq(1).all()


@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (5, 1)])
def test_tiny_tables_become_ordinary_tensors(new, saved, tmp_path, shape):
    values = torch.rand(shape)
    dcp.save({"a": {"written": new(values), "empty": new(shape=shape)}}, checkpoint_id=saved)
    dcp_to_torch_save(saved, tmp_path / "plain.pt")
    plain = torch.load(tmp_path / "plain.pt")["a"]
    assert torch.equal(plain["written"], values) and torch.equal(plain["empty"], values * 0)
    table = new(shape=shape)
    dcp.load({"a": {"written": table}}, checkpoint_id=saved)
    assert torch.equal(whole(table), values)


@pytest.mark.usefixtures("small_chunks")
def test_only_owned_rows_are_loaded_and_progress_counts_them(new, saved):
    source, table, on_save, on_load = new(), new(torch.ones(SHAPE)), [], []
    source.set_range(0, 0, 500, torch.rand(500, 8))
    part = source.for_checkpoint(progress=lambda *report: on_save.append(report))
    dcp.save({"table": part}, checkpoint_id=saved)
    part = table.for_checkpoint(100, 600, progress=lambda *report: on_load.append(report))
    dcp.load({"table": part}, checkpoint_id=saved)
    expected = torch.cat([torch.ones(100, 8), source.narrow(0, 100, 600), torch.ones(300, 8)])
    assert torch.equal(whole(table), expected)
    for reports, total in (on_save, 1000), (on_load, 600):
        assert len(reports) > 3 and reports == sorted(reports) and reports[-1] == (total, total)


@pytest.mark.usefixtures("small_chunks")
def test_rows_that_fill_a_gap_during_a_save_are_not_dropped_silently(new, saved):
    table = new()

    class Planner(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            table.set_range(0, 500, 1, torch.ones(1, 8))
            return super().finish_plan(plan)

    with pytest.raises(dcp.CheckpointException, match="while it was being saved"):
        dcp.save({"table": table}, checkpoint_id=saved, planner=Planner())


def test_a_checkpoint_of_another_shape_changes_nothing(new, saved):
    dcp.save({"table": torch.ones(999, 8)}, checkpoint_id=saved)
    table = new()
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"table": table}, checkpoint_id=saved)
    assert not whole(table).any()


def test_async_save_is_refused_with_the_cure(new, saved):
    with pytest.raises(RuntimeError, match="If this is async_save, use save"):
        dcp.async_save({"table": new()}, checkpoint_id=saved).result()


RANK = """
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=3)
    pair, values = dist.new_group([0, 1]), torch.arange(8000.0).view(1000, 8)

    def table(name):
        return KVTensor(root / name, (1000, 8), shards=2)

    if rank < 2:
        start, length = [(0, 301), (301, 699)][rank]
        mine = table(f"saver{rank}")
        mine.set_range(0, start, length, values[start : start + length])
        state = {"table": mine.for_checkpoint(start, length)}
        dcp.save(state, checkpoint_id=root / "by rows", process_group=pair)
    dist.barrier()

    start, length = [(0, 500), (500, 0), (500, 500)][rank]
    for name in f"loader{rank}", "shared":
        dcp.load({"table": table(name).for_checkpoint(start, length)}, checkpoint_id=root / "by rows")
    dcp.save({"table": table("shared").for_checkpoint(start, length)}, checkpoint_id=root / "one empty")
    dcp.save({"table": table("shared")}, checkpoint_id=root / "replicated")

    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    local = values.chunk(3, dim=1)[rank].clone()
    columns = DTensor.from_local(local, mesh, [Shard(1)], shape=values.shape, stride=(8, 1))
    dcp.save({"table": columns}, checkpoint_id=root / "by columns")
    dist.destroy_process_group()
"""
# The ranks are forks of one peer, since these imports take seconds.
RANKS = """
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    import torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard
    from torch_ipcrc.kv import KVTensor, _chunks

    _chunks.CHUNK_BYTES = 128 * 32
    for rank in range(3):
        if os.fork() == 0:
            signal.alarm(PATIENCE_S)
            try:
                exec(textwrap.dedent(each_rank))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
"""


def test_ranks_save_their_rows_and_another_number_of_ranks_loads_them(new, tmp_path, spawn):
    spawn().run(RANKS, each_rank=RANK, root=tmp_path)
    values = torch.arange(8000.0).view(SHAPE)
    assert torch.equal(whole(KVTensor(tmp_path / "shared")), values)
    for rank, owned in enumerate([slice(0, 500), slice(0), slice(500, 1000)]):
        expected = torch.zeros(SHAPE)
        expected[owned] = values[owned]
        assert torch.equal(whole(KVTensor(tmp_path / f"loader{rank}")), expected)
    for name in "by rows", "one empty", "replicated", "by columns":
        table = new()
        dcp.load({"table": table}, checkpoint_id=tmp_path / name)
        assert torch.equal(whole(table), values), name
