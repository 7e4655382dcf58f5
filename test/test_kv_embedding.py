"""A KVTensor where a program would use an embedding's weight."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from kv_tables import contents, noise, same_bits, small_blocks  # noqa: F401
from torch._subclasses import FakeTensorMode

from torch_ipcrc.kv import KVTensor, _layout

pytestmark = pytest.mark.usefixtures("small_blocks")
WEIGHT = torch.rand(300, 8, generator=torch.Generator().manual_seed(0))
IDS = {
    "a batch": torch.tensor([[[3, 299], [0, 3]], [[7, 8], [150, 9]]]),
    "transposed": torch.arange(12).view(3, 4).T,
    "int32": torch.tensor([5, 1], dtype=torch.int32),
    "lazily negated": torch.tensor([-5, -1])._neg_view(),
    "zeros without memory": torch._efficientzerotensor(2, dtype=torch.int64),
    "one": torch.tensor(4),
    "none": torch.empty(2, 0, dtype=torch.int64),
}


@pytest.fixture
def table(tmp_path):
    with KVTensor(tmp_path, WEIGHT.shape, shards=3) as table:
        yield table.copy_(WEIGHT)


def whole(table):
    return table.narrow(0, 0, len(table))


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.no_standin("kernels")
def test_ids_of_any_shape_give_rows_on_their_device(table, kind, device):
    ids = IDS[kind].to(device)
    layer = torch.nn.Embedding.from_pretrained(table, padding_idx=3)
    with torch.inference_mode():
        in_inference = F.embedding(ids, table)
    for rows in table[ids], F.embedding(ids, table), layer(ids), in_inference:
        assert type(rows) is torch.Tensor and rows.device == ids.device
        assert torch.equal(rows.cpu(), WEIGHT[IDS[kind].clone()])


def test_ints_lists_and_arrays_are_ids(table):
    numpy = pytest.importorskip("numpy")
    assert torch.equal(table[7], WEIGHT[7]) and torch.equal(table[numpy.int64(7)], WEIGHT[7])
    for ids in [[1, 2], [9, 1]], range(9, 3, -2), numpy.arange(6)[::-1], [], [[], []]:
        assert torch.equal(table[ids], WEIGHT[torch.tensor(list(ids), dtype=torch.int64)])


def test_rows_are_assigned_by_ids(table):
    expected, ids = WEIGHT.clone(), torch.tensor([[1, 200], [17, 4]])
    for target in table, expected:
        target[ids] = WEIGHT[:4].view(2, 2, 8)
        target[ids[0]] += 1
        target[5] = WEIGHT[0]
        target[[8, 9]] = WEIGHT[1]
        target[[10, 11]] = 0.5
    assert torch.equal(whole(table), expected)


@pytest.mark.parametrize("dtype", _layout.DTYPES.values(), ids=str)
def test_index_add_does_what_a_tensors_does(tmp_path, dtype):
    ids = torch.randint(40, (100,), generator=torch.Generator().manual_seed(0)) * 7
    expected, values = (noise(n, 8, torch.uint8, n).remainder(5).to(dtype) for n in (300, 100))
    with KVTensor(tmp_path, expected.shape, dtype, shards=2) as table:
        table.copy_(expected)
        alpha = True if dtype == torch.bool else 3
        try:
            expected.index_add_(0, ids, values, alpha=alpha)
        except RuntimeError:
            with pytest.raises(TypeError, match=f"torch can't add {dtype}"):
                table.index_add_(0, ids, values, alpha=alpha)
        else:
            assert table.index_add_(0, ids, values, alpha=alpha) is table
        assert same_bits(whole(table), expected)


@pytest.mark.no_standin("kernels")
def test_training_a_table_follows_training_an_embedding(table, device):
    layer = torch.nn.Embedding.from_pretrained(WEIGHT.clone(), freeze=False)
    for ids in torch.randint(300, (5, 16, 4), generator=torch.Generator().manual_seed(0)):
        layer.zero_grad()
        layer(ids).sum(1).square().mean().backward()
        layer.weight.detach().sub_(layer.weight.grad, alpha=0.1)
        rows = F.embedding(ids.to(device), table).requires_grad_()
        rows.sum(1).square().mean().backward()
        table.index_add_(0, ids.to(device), rows.grad, alpha=-0.1)
    torch.testing.assert_close(whole(table), layer.weight.detach())


def test_index_add_loses_no_update_between_threads_and_processes(tmp_path, spawn):
    table, peers = KVTensor(tmp_path, (1000, 4), torch.int64, shards=3), [spawn(), spawn()]
    batches = torch.randint(50, (4, 100, 16), generator=torch.Generator().manual_seed(0)) * 20
    source = "for ids in mine: table.index_add_(0, ids, torch.ones(16, 4, dtype=torch.int64))"
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(peer.run, source, table=table, mine=batches[n].tolist())
            for n, peer in enumerate(peers)
        ]
        jobs += [
            pool.submit(exec, source, {**globals(), "table": table, "mine": mine})
            for mine in batches[2:]
        ]
        for job in jobs:
            job.result()
    counts = batches.flatten().bincount(minlength=1000)
    assert torch.equal(whole(table), counts[:, None].expand(-1, 4))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_fake_tensors_are_refused(table):
    ids, strided = torch.tensor([1, 2]), torch.ones(8, 2).T
    with FakeTensorMode(allow_non_fake_inputs=True):
        for call in (
            lambda: table.narrow(0, 0, 2),
            lambda: table[ids],
            lambda: table.set_range(0, 0, 2, strided),
        ):
            with pytest.raises(RuntimeError, match="FakeTensor"):
                call()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_tracer_is_refused(table):
    from torch.fx.experimental.proxy_tensor import make_fx

    ids = torch.tensor([1, 2])
    uses = lambda i: torch.embedding(table, i), lambda i: table.copy_(torch.ones(table.shape))
    for use in uses:
        with pytest.raises(RuntimeError, match="can't be traced"):
            make_fx(use)(ids)
    with pytest.raises(RuntimeError, match="can't be traced"):
        torch.jit.trace(lambda i: table[i], ids)


def test_another_threads_export_does_not_count_as_tracing(table):
    class Model(torch.nn.Module):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                looked_up.append(pool.submit(lambda: table[[1]].tolist()).result())
            return x + 1

    looked_up = []
    torch.export.export(Model(), (torch.ones(1),), strict=False)
    assert looked_up == [table[[1]].tolist()]


def test_calls_that_want_a_tables_memory_are_refused(table):
    for call in lambda: torch.from_dlpack(table), lambda: table.apply_(abs):
        with pytest.raises(RuntimeError, match="rows are on disk"):
            call()


def test_unsigned_scalars_of_numpy_are_ids(table):
    hashed = pytest.importorskip("numpy").array([1, 2], dtype="uint64")
    assert torch.equal(table[list(hashed)], table[[1, 2]])
    assert torch.equal(table[hashed[0]], table[1])


def test_index_add_works_in_a_child_whose_parent_has_used_torchs_threads(tmp_path, spawn):
    table = KVTensor(tmp_path, (4, 32), torch.bfloat16, shards=1)
    source = """
        torch.set_num_threads(2)
        torch.ones(2**17).sum()
        if (child := os.fork()) == 0:
            signal.alarm(10)
            table.index_add_(0, [1] * 300, torch.ones(300, 32, dtype=torch.bfloat16))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    spawn().run(source, table=table)
    assert (table[1] == 300).all()


def test_what_is_refused_changes_nothing(table, tmp_path):
    ids, rows, before = torch.tensor([1, 2]), torch.ones(2, 8), contents(tmp_path)
    freed = torch.ones(3, 8)[1:]
    freed.untyped_storage().resize_(0)
    for error, words, call in [
        (IndexError, "id 300 is out of bounds", lambda: table[[[0], [300]]]),
        (IndexError, "id -1 is out of bounds", lambda: F.embedding(torch.tensor([-1]), table)),
        (IndexError, "id 300 is out of bounds", lambda: table.index_add_(0, [1, 300], rows)),
        (TypeError, "must be integers", lambda: table[torch.ones(300, dtype=torch.bool)]),
        (TypeError, "must be integers", lambda: table[True]),
        (TypeError, "list of 64-bit ints", lambda: table[[[1], [2, 3]]]),
        (RuntimeError, "does not support", lambda: table[1, 2]),
        (RuntimeError, "does not support", lambda: table.__setitem__((ids, 2), 0)),
        (RuntimeError, "does not support", lambda: F.embedding(ids, table, max_norm=1)),
        (RuntimeError, "index_add_", lambda: torch.nn.Embedding.from_pretrained(table, False)),
        (ValueError, "dim must be 0", lambda: table.index_add_(1, ids, rows)),
        (ValueError, r"shape \(2, 8\)", lambda: table.index_add_(0, ids, rows[:1])),
        (ValueError, r"shape \(2, 8\)", lambda: table.__setitem__(ids, torch.ones(3, 8))),
        (TypeError, "the table's dtype", lambda: table.index_add_(0, ids, rows.double())),
        (ValueError, "storage of values has been freed", lambda: table.__setitem__(ids, freed)),
        (TypeError, "alpha must be a number", lambda: table.index_add_(0, ids, rows, alpha="1")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert contents(tmp_path) == before
