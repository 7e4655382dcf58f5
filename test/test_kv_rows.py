"""A KVTensor reads back what was written, as a plain tensor would."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kv_tables import disk_bytes, noise, same_bits, small_blocks  # noqa: F401
from peers import MIB, busy

from torch_ipcrc.kv import KVTensor, _layout, _staging, _tensor

ROWS = 700
ranges = st.tuples(st.integers(0, ROWS), st.integers(0, ROWS)).map(sorted)
id_lists = st.lists(st.integers(0, ROWS - 1) | st.integers(60, 70), max_size=40)
steps = st.lists(
    st.tuples(st.sampled_from(["set_range", "narrow", "replace"]), ranges)
    | st.tuples(st.sampled_from(["scatter", "gather"]), id_lists),
    min_size=3,
    max_size=25,
)


def replay(table, model, first, script):
    """Applies the steps to the rows of the table from `first` on, and to the model."""
    for seed, (name, where) in enumerate(script):
        if name in ("scatter", "gather"):
            ids = torch.tensor(where, dtype=torch.int64)
            if name == "gather":
                assert torch.equal(table.get_weights_by_ids(ids + first), model[ids])
                continue
            values = noise(len(ids), model.shape[1], model.dtype, seed)
            table.set_weights_and_ids(values, ids + first)
            for row, value in zip(where, values, strict=True):
                model[row] = value
            continue
        start, stop = where
        if name == "narrow":
            assert torch.equal(table.narrow(0, first + start, stop - start), model[start:stop])
        elif name == "set_range":
            model[start:stop] = noise(stop - start, model.shape[1], model.dtype, seed)
            table.set_range(0, first + start, stop - start, model[start:stop])
        else:
            # What loading a packed chunk of a checkpoint does.
            ids = torch.arange(start, stop)[:: [1, 2, 9][seed % 3]][: seed * 10]
            model[start:stop] = 0
            model[ids] = noise(len(ids), model.shape[1], model.dtype, seed)
            rows = range(first + start, first + stop)
            with table._handle.writing(rows) as call:
                _staging.replace(call, rows, ids + first, model[ids])


@pytest.mark.usefixtures("small_blocks")
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
@given(
    scripts=st.lists(steps, min_size=1, max_size=4),
    width=st.sampled_from([1, 3, 8, 300]),
    dtype=st.sampled_from([torch.uint8, torch.int32]),
    shards=st.integers(1, 3),
)
def test_threads_that_share_blocks_agree_with_a_plain_tensor(
    tmp_path_factory, scripts, width, dtype, shards
):
    path, model = tmp_path_factory.mktemp("table"), torch.zeros(4 * ROWS, width, dtype=dtype)
    with KVTensor(path, model.shape, dtype, shards) as table, ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(replay, table, model[n * ROWS : (n + 1) * ROWS], n * ROWS, script)
            for n, script in enumerate(scripts)
        ]
        for job in jobs:
            job.result()
    with KVTensor(path) as table:
        assert torch.equal(table.narrow(0, 0, len(model)), model)
        assert torch.equal(table.get_weights_by_ids(torch.arange(len(model))), model)


@pytest.mark.parametrize("dtype", _layout.DTYPES.values(), ids=str)
@pytest.mark.no_standin("kernels")
def test_every_dtype_keeps_its_bits(tmp_path, dtype, device):
    values = noise(50, 6, dtype)
    with KVTensor(tmp_path, (100, 3), dtype, shards=1) as table:
        strided = values.to(device)[:, ::2]
        table.set_range(0, 0, 50, strided)
        table.set_weights_and_ids(strided, torch.arange(50, 100, device=device))
        assert same_bits(table.narrow(0, 0, 50), values[:, ::2])
        assert same_bits(table.get_weights_by_ids(range(50, 100)), values[:, ::2])


KINDS = {
    "contiguous": lambda x: x,
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "transposed": lambda x: x.T.contiguous().T,
    "every other row": lambda x: x.repeat_interleave(2, dim=0)[::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "parameter": torch.nn.Parameter,
    "in a graph": lambda x: x.requires_grad_() * 2,
    "lazily negated": lambda x: x._neg_view(),
    "inference": torch.inference_mode()(torch.clone),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.no_standin("kernels")
def test_values_of_any_kind_are_stored_as_they_read(tmp_path, monkeypatch, kind, device):
    monkeypatch.setattr(_staging, "PIECE_BYTES", 4096)
    values = KINDS[kind](torch.rand(500, 8, device=device))
    with KVTensor(tmp_path, (1000, 8), shards=3) as table:
        table.set_range(0, 0, 500, values)
        table.set_weights_and_ids(values, torch.arange(999, 499, -1))
        got = table.narrow(0, 0, 1000)
    assert type(got) is torch.Tensor and not got.requires_grad
    assert torch.equal(got, torch.cat([values, values.flip(0)]).cpu())


@pytest.mark.no_standin("kernels")
def test_a_range_of_many_stripes_goes_to_every_shard(tmp_path, device):
    values = torch.rand(40 * MIB // 512 + 77, 128, device=device)
    with KVTensor(tmp_path, (10**6, 128), shards=4) as table:
        table.set_range(0, 1001, len(values), values)
        assert torch.equal(table.narrow(0, 1001, len(values), device=device), values)
        ids = torch.randint(len(values), (70_000,), device=device)
        assert torch.equal(table.get_weights_by_ids(ids + 1001, device=device), values[ids])
    assert all(8 * MIB < path.stat().st_size < 13 * MIB for path in tmp_path.glob("*.mdb"))


@pytest.mark.parametrize("stride", [1, 2])
def test_of_repeated_ids_the_last_wins(tmp_path, stride):
    ids = torch.arange(70_000) % 7
    with KVTensor(tmp_path, (7, 1), torch.int64, shards=1) as table:
        table.set_weights_and_ids(
            torch.arange(len(ids)).repeat(stride, 1).T.contiguous()[:, :1], ids
        )
        assert table.narrow(0, 0, 7).flatten().tolist() == [
            max(range(row, len(ids), 7)) for row in range(7)
        ]


def test_unwritten_rows_are_zeros_and_take_no_disk(tmp_path):
    ids = [*random.Random(0).sample(range(2**40), 2000), 2**40 - 1]
    values = torch.rand(len(ids), 128)
    with KVTensor(tmp_path, (2**40, 128)) as table:
        empty = disk_bytes(tmp_path)
        table.set_weights_and_ids(values, ids)
        assert torch.equal(table.get_weights_by_ids(ids), values)
        assert not table.narrow(0, 2**40 - 5000, 4999).any()
    assert empty < MIB and disk_bytes(tmp_path) - empty < 3 * values.nbytes


def test_rewriting_rows_reuses_the_disk(tmp_path):
    values, generator = torch.rand(16384, 128), torch.Generator().manual_seed(0)
    with KVTensor(tmp_path, values.shape, shards=1) as table:
        sizes = []
        for _ in range(12):
            table.set_range(0, 0, len(values), values)
            for ids in torch.randint(len(values), (8, 512), generator=generator):
                table.set_weights_and_ids(values[ids], ids)
            sizes.append(disk_bytes(tmp_path))
        assert torch.equal(table.narrow(0, 0, len(values)), values)
    assert sizes[-1] < 1.1 * sizes[5] and sizes[-1] < 2.5 * values.nbytes


def test_overwriting_a_range_adds_little_to_a_shard(tmp_path):
    values = torch.rand(8 * MIB // 512, 128)
    with KVTensor(tmp_path, values.shape, shards=1) as table:
        table.copy_(values)
        before = disk_bytes(tmp_path)
        table.copy_(values)
        assert disk_bytes(tmp_path) - before < 1.5 * MIB


def test_filling_a_table_by_random_ids_leaves_few_free_pages(tmp_path):
    values = torch.rand(32768, 128)
    with KVTensor(tmp_path, values.shape, shards=8) as table:
        order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
        for ids in order.split(1024):
            table.set_weights_and_ids(values[ids], ids)
        assert torch.equal(table.narrow(0, 0, len(values)), values)
    assert disk_bytes(tmp_path) < 2.7 * values.nbytes


def test_rows_may_be_larger_than_a_stripe(tmp_path):
    values = torch.rand(3, 600_000)
    with KVTensor(tmp_path, (5, 600_000), shards=2) as table:
        table.set_range(0, 0, 3, values)
        table.set_weights_and_ids(values[:1], [4])
        assert torch.equal(table.get_weights_by_ids([4, 1, 2]), values)
        assert not table.narrow(0, 3, 1).any()


@pytest.mark.parametrize("rows", [0, 5])
def test_empty_ranges_and_ids_do_nothing(tmp_path, rows):
    with KVTensor(tmp_path, (rows, 4), shards=1) as table:
        table.set_range(0, rows, 0, torch.empty(0, 4))
        table.set_weights_and_ids(torch.empty(0, 4), [])
        assert table.narrow(0, rows, 0).shape == table.get_weights_by_ids([]).shape == (0, 4)


def test_what_is_read_is_a_copy(tmp_path):
    with KVTensor(tmp_path, (4, 2), shards=1) as table:
        table.narrow(0, 0, 4).add_(1)
        assert not table.narrow(0, 0, 4).any()


def test_the_default_device_changes_nothing(tmp_path):
    values = torch.rand(2, 4).T
    with torch.device("meta"), KVTensor(tmp_path, (4, 2), shards=1) as table:
        table.set_range(0, 0, 4, values)
        table.set_weights_and_ids(values, [0, 1, 2, 3])
        assert torch.equal(table.get_weights_by_ids([0, 1, 2, 3]), values)


def test_a_long_write_reports_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_tensor, "_STEP_BYTES", 400 * 8)
    reports, values = [], torch.rand(1000, 2)
    with KVTensor(tmp_path, (2000, 2), shards=1) as table:
        table.set_range(0, 7, 1000, values, progress=lambda *report: reports.append(report))
        assert torch.equal(table.narrow(0, 7, 1000), values)
        table.set_range(0, 7, 1000, values, progress=True)
    assert reports == [(400, 1000), (800, 1000), (1000, 1000)]
    assert capsys.readouterr().err.endswith(f"{tmp_path}: 1,000 of 1,000 rows (100%)\n")


def test_a_large_range_streams_in_bounded_memory_without_numpy(tmp_path, spawn):
    source = """
        import re, shutil
        assert not {"lmdb", "torch.distributed.checkpoint"} & set(sys.modules)
        sys.modules["numpy"] = torch.Tensor.numpy = torch.from_numpy = None
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        table = ipcrc.KVTensor(path, (2**19, 128), shards=4)
        # ru_maxrss would start at the peak of the process that started this one.
        peak_kib = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
        before = peak_kib()
        table.set_range(0, 0, 2**19, torch.ones(1, 128).expand(2**19, 128))
        grown_kib = peak_kib() - before
        assert grown_kib < table.numel() * 4 / 1024 / 3, grown_kib
        assert table.get_weights_by_ids([0, 2**19 - 1]).all()
        shutil.rmtree(table.path)
    """
    spawn().run(source, path=tmp_path)


@pytest.mark.cuda
def test_gpu_values_are_read_in_the_order_of_the_callers_stream(tmp_path):
    values = torch.zeros(16 * MIB // 512, 128, device="cuda")
    torch.cuda.synchronize()
    with (
        KVTensor(tmp_path, values.shape, shards=4) as table,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        table.set_range(0, 0, len(values), values.fill_(2))
        busy(0.3)
        table.set_range(0, 0, len(values), values.fill_(1))
        assert (table.narrow(0, 0, len(values)) == 1).all()


@pytest.mark.gpu
def test_a_large_gpu_range_goes_through_small_pinned_buffers(tmp_path, monkeypatch):
    seen, pieces = set(), _staging._pieces

    def watched(*arguments):
        for part, buffer in pieces(*arguments):
            seen.add((buffer.is_pinned(), buffer.nbytes))
            yield part, buffer

    monkeypatch.setattr(_staging, "_pieces", watched)
    values = torch.rand(128, 64 * MIB // 512, device="cuda").T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with KVTensor(tmp_path, values.shape, shards=4) as table:
        table.set_range(0, 0, len(values), values)
        assert torch.cuda.max_memory_allocated() - before <= 16 * MIB
        assert torch.equal(table.narrow(0, 0, len(values), device="cuda"), values)
    assert seen == {(True, 8 * MIB)}
