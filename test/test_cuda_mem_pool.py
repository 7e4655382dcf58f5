"""torch.cuda.MemPool. Each test has a process of its own, with an empty heap."""

import pytest

pytestmark = pytest.mark.cuda

# An allocator of two C functions, which are Python callbacks around cudaMalloc and cudaFree.
POOLS = """
import ctypes, gc, pytest
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from torch_ipcrc._build import _toolchain

cudart, calls = ctypes.CDLL(None if standin.ACTIVE else _toolchain.cuda_runtime_library()), []

@CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def own_malloc(size, device, stream):
    calls.append("malloc")
    block = c_void_p()
    cudart.cudaMalloc(ctypes.byref(block), c_size_t(size))
    return block.value

@CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
def own_free(block, size, device, stream):
    calls.append("free")
    cudart.cudaFree(c_void_p(block))

def make_pool(**options):
    functions = (ctypes.cast(function, c_void_p).value for function in (own_malloc, own_free))
    return torch.cuda.MemPool(torch._C._cuda_customAllocator(*functions) if own else None, **options)

def megabytes(count):
    return torch.ones(count * MIB, dtype=torch.uint8, device="cuda")

torch.cuda.init()
"""


@pytest.fixture(params=[False, True], ids=["ours", "its own allocator"])
def peer(request, spawn):
    peer = spawn()
    peer.run(POOLS, own=request.param)
    return peer


def test_a_pool_keeps_its_memory_apart_and_gives_it_back(peer):
    peer.run(
        """
        pool, outside = make_pool(), megabytes(4)
        with torch.cuda.use_mem_pool(pool):
            assert pool.use_count() == 2
            inside = [megabytes(12), megabytes(12)]
        assert pool.use_count() == 1
        assert [(s["total_size"], s["is_expandable"]) for s in pool.snapshot()] == [(12 * MIB, False)] * 2
        assert len(torch.cuda.memory_snapshot()) == 3
        assert torch.cuda.memory_allocated() == 28 * MIB
        del inside
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 28 * MIB
        del pool
        assert torch.cuda.memory_reserved() == 4 * MIB
        assert calls == (["malloc", "malloc", "free", "free"] if own else [])
        """
    )


def test_no_split_gives_each_tensor_a_segment(peer):
    peer.run(
        """
        for no_split, segments in (False, 1), (True, 3):
            pool = make_pool(no_split=no_split)
            with torch.cuda.use_mem_pool(pool):
                tensors = [megabytes(4) for _ in range(3)]
            assert len(pool.snapshot()) == segments
            del tensors
        """
    )


def test_use_on_oom_lends_a_pools_free_memory(peer):
    peer.run(
        """
        torch.cuda.set_per_process_memory_fraction(100 * MIB / torch.cuda.mem_get_info()[1])
        pools = [make_pool(use_on_oom=lends) for lends in (False, True)]
        for pool in pools:
            with torch.cuda.use_mem_pool(pool):
                address = megabytes(40).data_ptr()
        borrowed = megabytes(30)
        assert borrowed.data_ptr() == address
        with pytest.raises(torch.OutOfMemoryError):
            megabytes(30)
        """
    )


def test_record_stream_holds_a_pools_block_back(peer):
    peer.run(
        """
        pool, side = make_pool(), torch.cuda.Stream()
        with torch.cuda.use_mem_pool(pool):
            tensor = megabytes(12)
            with torch.cuda.stream(side):
                busy(1)
            tensor.record_stream(side)
            address = tensor.data_ptr()
            del tensor
            assert megabytes(12).data_ptr() != address
        """
    )


def test_a_graph_is_captured_into_a_pool_while_its_blocks_are_freed(peer):
    peer.run(
        """
        pool, graph, stream = make_pool(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.use_mem_pool(pool):
            x, dropped = megabytes(12), megabytes(12)
        with torch.cuda.graph(graph, stream=stream):
            dropped.record_stream(stream)
            del dropped
            y = x + 1
        into_pool = torch.cuda.CUDAGraph()
        with torch.cuda.graph(into_pool, pool=pool.id):
            z = y + 1
        graph.replay()
        into_pool.replay()
        assert holds(z, 3)
        assert sum(s["allocated_size"] for s in pool.snapshot()) == 24 * MIB
        """
    )


def test_a_pools_tensor_can_be_sent(peer, spawn):
    peer.run("pool = make_pool()\nwith torch.cuda.use_mem_pool(pool): t = megabytes(12)")
    message = peer.get("bytes(__import__('multiprocessing').reduction.ForkingPickler.dumps(t))")
    assert spawn().get("holds(__import__('pickle').loads(m), 1)", m=message)


def test_idle_workspaces_go_before_a_pools_own_allocator_fails(spawn):
    spawn().run(
        'os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"'
        + POOLS
        + """
x, real_malloc = torch.ones(64, 64, device="cuda"), own_malloc
with torch.cuda.stream(torch.cuda.Stream()):
    x @ x
assert len(ipcrc.cublas.workspaces()) == 1

@CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def own_malloc(*request):
    return None if ipcrc.cublas.workspaces() else real_malloc(*request)

pool = make_pool()
with torch.cuda.use_mem_pool(pool):
    tensor = megabytes(12)
assert torch.cuda.memory_reserved() == 14 * MIB and holds(tensor, 1)
""",
        own=True,
    )
