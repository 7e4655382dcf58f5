"""What only later versions of PyTorch ask of an allocator. Each test has a process of its own."""

import inspect

import pytest
import torch
from peers import run_python

pytestmark = pytest.mark.cuda

PREAMBLE = """
import concurrent.futures, gc, pytest
from libcuda import call, output_of
from torch.cuda import memory
from torch_ipcrc import cublas, pinned

def pin(value, nbytes=4 * MIB):
    return torch.empty(nbytes // 4, dtype=torch.int32, pin_memory=True).fill_(value)
"""


def needs(present):
    return pytest.mark.skipif(not present, reason="this version of torch lacks it")


HISTORY_OPTIONS = inspect.signature(torch.cuda.memory._record_memory_history_impl).parameters
needs_pinned_history = needs("record_pinned_host_memory" in HISTORY_OPTIONS)
needs_host_pools = needs(hasattr(torch.cuda, "HostMemPool"))
needs_restore = needs(hasattr(torch.cuda.memory, "_restore_expandable_segments"))


@needs(torch.__version__ >= (2, 15))
def test_the_workspace_of_one_operation_is_left_to_pytorch(run):
    run(
        """
        a, out, graph = filled(1, "cuda").view(torch.float).view(1024, -1), torch.ones(1024, 1024, device="cuda"), torch.cuda.CUDAGraph()
        start = torch.cuda.memory_allocated()
        torch.mm(a, a, out=out), torch.addmm(a[0], a, a, out=out)
        assert torch.cuda.max_memory_allocated() > start
        assert cublas.workspaces() == [] and torch.cuda.memory_allocated() == start
        with torch.cuda.graph(graph):
            torch.mm(a, a, out=out)
        cublas.clear(), torch.cuda.empty_cache()
        junk = overwrite_free_memory("cuda")
        graph.replay()
        assert all(holds(tensor, -1) for tensor in junk)
        """
    )


@needs(torch.__version__ >= (2, 15))
def test_the_workspace_of_one_operation_is_no_entry_though_we_expected_entries(run):
    run(
        """
        os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
        a, out = torch.ones(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
        del os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"]
        start = torch.cuda.memory_allocated()
        cublas.clear(), torch.mm(a, a, out=out), torch.addmm(a[0], a, a, out=out)
        assert cublas.workspaces() == [] and torch.cuda.memory_allocated() == start
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 2 * MIB
        """
    )


@needs_pinned_history
def test_pinned_memory_is_in_snapshots_with_its_own_history(run):
    run(
        """
        import warnings
        warnings.simplefilter("error")
        memory._record_memory_history(stacks="python", record_pinned_host_memory=True, record_cuda=False)
        filled(0, "cuda")
        kept, address = pin(1), pin(2, 1000).data_ptr()
        snapshot = memory._snapshot()
        assert not any(snapshot["device_traces"])

        segments = snapshot["host_segments"]
        assert sum(s["total_size"] for s in segments) == pinned.stats()["reserved_bytes"]
        [live] = [b for s in segments for b in s["blocks"] if b["state"] == "active_allocated"]
        assert (live["address"], live["size"]) == (kept.data_ptr(), kept.nbytes)
        assert "pin" in [frame["name"] for frame in live["frames"]]
        trace = snapshot["host_traces"]
        assert [entry["action"] for entry in trace] == [
            "segment_alloc", "alloc", "segment_alloc", "alloc", "free_requested", "free_completed",
        ]
        assert (trace[3]["addr"], trace[3]["size"]) == (address, 1000) and trace[4]["frames"]
        assert abs(trace[0]["time_us"] / 1e6 - time.time()) < 60
        pinned.empty_cache()
        assert memory._snapshot()["host_traces"][-1]["action"] == "segment_free"
        """
    )


@needs_pinned_history
def test_pinned_history_keeps_the_newest_entries_and_only_while_it_is_asked_for(run):
    run(
        """
        memory._record_memory_history(context=None)
        pin(0, 4)
        assert not memory._snapshot().get("host_traces") and not any(memory._snapshot()["segments"])
        memory._record_memory_history(context=None, max_entries=3, record_pinned_host_memory=True)
        for nbytes in 8, 12, 16:
            pin(0, nbytes)
        assert [entry["size"] for entry in memory._snapshot()["host_traces"]] == [16] * 3
        """
    )


@needs_host_pools
def test_a_host_pool_takes_the_pinned_memory_of_the_thread_that_is_in_it(run):
    run(
        """
        torch.cuda.init()
        pool, before = torch.cuda.HostMemPool(), pin(0)
        with torch.cuda.use_mem_pool(pool), concurrent.futures.ThreadPoolExecutor() as threads:
            with torch.cuda.use_mem_pool(pool):
                assert pool.use_count() == 3
            inside, elsewhere = pin(7), threads.submit(pin, 1).result()
        after, address = pin(2), inside.data_ptr()
        assert pinned.stats()["allocated_bytes"] == 12 * MIB
        assert torch.cuda.host_memory_stats()["active_bytes.current"] == 16 * MIB

        target = filled(0, "cuda")
        with held(), torch.cuda.use_mem_pool(pool):
            target.copy_(inside, non_blocking=True)
            del inside
            junk = pin(-1)
        assert holds(target, 7)
        with torch.cuda.use_mem_pool(pool):
            assert pin(0).data_ptr() == address
        del junk, pool
        gc.collect()
        assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == pinned.stats()["reserved_bytes"]
        """
    )


@needs_host_pools
def test_a_graph_keeps_what_it_copies_from_a_host_pool(run):
    run(
        """
        pool, graph, target = torch.cuda.HostMemPool(), torch.cuda.CUDAGraph(), filled(0, "cuda")
        with torch.cuda.graph(graph, capture_error_mode="relaxed"), torch.cuda.use_mem_pool(pool):
            target.copy_(pin(7), non_blocking=True)
        assert pool.use_count() == 2
        with torch.cuda.use_mem_pool(pool):
            junk = [pin(-1) for _ in range(3)]
        graph.replay()
        assert holds(target, 7)
        del graph
        assert pool.use_count() == 1
        """
    )


def test_a_lazy_clone_copies_only_when_it_is_written(run):
    run(
        """
        tensor = filled(7, "cuda")
        clone = tensor._lazy_clone()
        assert torch.cuda.memory_allocated() == 4 * MIB
        clone.add_(1)
        assert torch.cuda.memory_allocated() > 4 * MIB and holds(tensor, 7) and holds(clone, 8)
        """
    )


def test_a_lazy_clone_is_as_lazy_behind_the_relay():
    run_python(
        """
        from peers import *
        tensor = torch.ones(MIB, device="cuda")
        ours = ipcrc.empty(4, device="cuda")
        clone = tensor._lazy_clone()
        assert not ipcrc.is_installed() and torch.cuda.memory_allocated() == 4 * MIB
        """,
        TORCH_IPCRC_AUTO_INSTALL=0,
    )


@needs_restore
@pytest.mark.parametrize("private", [False, True])
def test_a_saved_segment_is_restored_at_its_address(spawn, private):
    saver, loader = spawn(), spawn()
    saver.run(
        """
        import contextlib
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool) if private else contextlib.nullcontext():
            first, second = filled(1, "cuda"), filled(2, "cuda")
        """,
        private=private,
    )
    loader.run(
        PREAMBLE
        + """
import contextlib
torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
other = filled(0, "cuda", 512)

# This process has its own use for the saver's addresses, so the test moves them to free ones.
[segment] = segments
size = segment["expandable_reservation_size"]
base = output_of("cuMemAddressReserve", size, 2 * MIB, 0, 0)
call("cuMemAddressFree", base, size)
shift = base - segment["expandable_segment_base"]
segment["address"] += shift
segment["expandable_segment_base"] += shift

pool = torch.cuda.MemPool()
memory._restore_expandable_segments(segments, pool.id if private else (0, 0))
storage = torch.UntypedStorage(0, device="cuda")
with torch.cuda.use_mem_pool(pool) if private else contextlib.nullcontext():
    storage._resize_with_addr_(4 * MIB, address + shift)
tensor = torch.empty(0, dtype=torch.int32, device="cuda").set_(storage).fill_(7)
assert tensor.data_ptr() == address + shift and holds(tensor, 7)
assert torch.cuda.memory_allocated() == 4 * MIB + 512

del tensor, storage, pool
gc.collect(), torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() == 2 * MIB
""",
        segments=saver.get("torch.cuda.memory_snapshot()"),
        address=saver.get("second.data_ptr()"),
        private=private,
    )
