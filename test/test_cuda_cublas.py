"""cuBLAS workspaces. Each test on a GPU has a process of its own, which starts with none."""

import textwrap

import pytest
from peers import run_python
from torch_faults import needs_failed_captures_released

PREAMBLE = """
import concurrent.futures, gc, threading, pytest
from peers import *
from torch_ipcrc.cublas import clear, workspaces

# Without this, torch 2.15 and later keep no workspace between operations.
os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"

def operands():
    '''Their product is split along the long side, and summed through the workspace.'''
    a, b = torch.randn(64, 65536, device="cuda"), torch.randn(65536, 64, device="cuda")
    expected = (a.cpu() @ b.cpu()).cuda()
    torch.cuda.synchronize()
    return a, b, expected

def close(product, expected):
    return torch.allclose(product, expected, atol=0.1)

def in_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()

def pool_of(graph):
    return [w for w in workspaces() if w.graph == graph.pool()]

a, b, expected = operands()
start = torch.cuda.memory_allocated()
"""


def test_the_calls_work_with_any_build_of_torch_and_do_not_start_cuda(spawn):
    spawn().run(
        """
        ipcrc.cublas.clear()
        assert ipcrc.cublas.workspaces() == [] and not torch.cuda.is_initialized()
        """
    )


@pytest.mark.cuda
def test_a_clear_frees_those_outside_graphs_and_no_others(run):
    run(
        """
        graph = torch.cuda.CUDAGraph()
        a @ b
        with torch.cuda.graph(graph):
            a @ b
        a @ b
        assert {w.graph for w in workspaces()} == {None, graph.pool()}
        allocated = torch.cuda.memory_allocated()
        clear()
        [kept] = workspaces()
        assert kept.graph == graph.pool() and torch.cuda.memory_allocated() == allocated - kept.nbytes
        """
    )


@pytest.mark.cuda
@pytest.mark.parametrize("empty_cache", ["torch.cuda.empty_cache", "ipcrc.empty_cache"])
def test_each_thread_has_its_own_on_each_stream_and_a_tensor_is_none(run, empty_cache):
    run(
        """
        a @ b
        [mine] = workspaces()
        assert (mine.device, mine.stream, mine["graph"]) == (a.device, 0, None)
        assert torch.cuda.memory_allocated() == start + mine.nbytes
        same_size = torch.empty(0, dtype=torch.uint8, device="cuda").resize_(mine.nbytes)
        assert in_thread(lambda: (a @ b, workspaces())[1]) == [mine, mine]
        assert workspaces() == [mine]
        del same_size
        torch.nn.functional.linear(a, b.t().contiguous(), expected[0])
        assert torch.cuda.memory_allocated() == start + sum(w.nbytes for w in workspaces())
        eval(empty_cache)()
        assert workspaces() == [] and torch.cuda.memory_allocated() == start
        """,
        empty_cache=empty_cache,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("lagging", [False, True])
def test_threads_that_go_round_many_streams_need_few(run, lagging):
    run(
        """
        streams, everyone = [torch.cuda.Stream() for _ in range(32)], threading.Barrier(8)
        a @ b
        size, products = workspaces()[0].nbytes, []
        for stream in streams if lagging else ():
            with torch.cuda.stream(stream):
                busy(0.3)
        def work():
            for stream in streams * 3:
                with torch.cuda.stream(stream):
                    products.append(a @ b)
            everyone.wait()
        threads = [threading.Thread(target=work) for _ in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert len(workspaces()) == 1
        torch.cuda.synchronize()
        assert torch.cuda.max_memory_reserved() < start + 128 * MIB + 28 * size
        assert len(products) == 768 and all(close(product, expected) for product in products)
        products.clear()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < start + 8 * MIB
        """,
        lagging=lagging,
    )


@pytest.mark.cuda
def test_idle_ones_go_before_the_heap_grows(run):
    run(
        """
        with torch.cuda.stream(torch.cuda.Stream()):
            a @ b
        torch.cuda.synchronize()
        reserved, size = torch.cuda.memory_reserved(), workspaces()[0].nbytes
        tensor = filled(1, "cuda", 64 * MIB)
        assert workspaces() == []
        assert torch.cuda.memory_reserved() <= reserved + 66 * MIB - size
        """
    )


@pytest.mark.gpu
def test_a_stream_that_the_program_has_destroyed_is_never_touched(run):
    run(
        """
        import ctypes
        cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        product = torch.empty_like(expected)
        assert cuda.cuStreamCreate(ctypes.byref(handle), 1) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            torch.mm(a, b, out=product)
        assert cuda.cuStreamSynchronize(handle) == cuda.cuStreamDestroy_v2(handle) == 0
        assert close(a @ b, product) and holds(filled(1, "cuda", 64 * MIB), 1)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < start + 8 * MIB
        """
    )


@pytest.mark.cuda
def test_a_clear_frees_those_of_backward_passes_and_of_waiting_threads(run):
    run(
        """
        leaf = a.detach().requires_grad_()
        torch.autograd.grad((leaf @ b).sum(), leaf)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(torch.mm, a, b).result().cpu()
            time.sleep(0.05)
            assert len(workspaces()) == 3
            with torch.inference_mode():
                torch.ops.ipcrc.clear_cublas_workspaces()
            assert workspaces() == [] and torch.cuda.memory_allocated() == start
            clear()
            torch.cuda.empty_cache()
            assert torch.cuda.memory_reserved() < start + 8 * MIB
        """
    )


@pytest.mark.gpu
def test_clears_and_captures_take_nothing_from_under_other_threads(run):
    run(
        """
        done, streams = threading.Event(), [torch.cuda.Stream() for _ in range(3)]
        ready = threading.Barrier(4)
        def work(stream):
            wrong = rounds = 0
            with torch.cuda.stream(stream):
                a @ b
                ready.wait()
                while not done.is_set():
                    wrong += not close(torch.addmm(torch.zeros_like(expected[0]), a, b), a @ b)
                    wrong += not close(a @ b, expected)
                    rounds += 1
            return wrong, rounds > 0
        a @ b
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            results = threads.map(work, streams)
            ready.wait()
            try:
                with torch.cuda.stream(torch.cuda.Stream()):
                    for _ in range(40):
                        clear()
                        torch._C._cuda_clearCublasWorkspaces()
                        torch.cuda.empty_cache()
                        graph = torch.cuda.CUDAGraph()
                        graph.capture_begin(capture_error_mode="thread_local")
                        product = a @ b
                        graph.capture_end()
                        graph.replay()
                        assert close(product, expected)
            finally:
                done.set()
            assert list(results) == [(0, True)] * 3
        """
    )


@pytest.mark.gpu
def test_a_graphs_workspace_is_in_its_pool_and_lives_exactly_as_long(run):
    run(
        """
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        def capture():
            with torch.cuda.stream(stream):
                a @ b
            with torch.cuda.graph(graph, stream=stream):
                return a @ b
        product = in_thread(capture)
        [held] = workspaces()
        assert (held.graph, held.stream) == (graph.pool(), stream.cuda_stream)
        assert held.nbytes in [
            block["size"]
            for segment in torch.cuda.memory_snapshot(graph.pool())
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        ]
        # A thread can't make its handle during a capture.
        torch.cuda.current_blas_handle()
        sibling = torch.cuda.CUDAGraph()
        with torch.cuda.graph(sibling, graph.pool(), stream):
            again = a @ b
        del sibling
        clear()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        assert workspaces() == [held]
        with torch.cuda.stream(stream):
            junk = overwrite_free_memory("cuda", 32 * MIB)
        graph.replay()
        assert close(product, expected) and all(holds(tensor, -1) for tensor in junk)
        del graph, product, again, junk
        assert workspaces() == [] and torch.cuda.memory_allocated() == start
        """
    )


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["main", "side", "backward"])
def test_graphs_of_one_stream_replay_at_once_and_beside_eager_work(run, where):
    run(
        """
        main, side = torch.cuda.Stream(), torch.cuda.Stream()
        def multiply(a, b, products):
            for product in products:
                if where == "main":
                    torch.mm(a, b, out=product)
                elif where == "side":
                    # The side stream allocates nothing, so nothing tells us that it has joined.
                    side.wait_stream(main)
                    with torch.cuda.stream(side):
                        torch.mm(a, b, out=product)
                    main.wait_stream(side)
                else:
                    weight = torch.zeros_like(product, requires_grad=True)
                    product.copy_(torch.autograd.grad(a.t() @ weight, weight, b)[0])
        jobs = []
        for _ in range(2):
            a, b, expected = operands()
            graph, products = torch.cuda.CUDAGraph(), torch.empty(20, 64, 64, device="cuda")
            with torch.cuda.stream(main):
                multiply(a, b, products)
                torch.cuda.synchronize()
                graph.capture_begin()
                multiply(a, b, products)
                graph.capture_end()
            assert len(pool_of(graph)) == (2 if where == "backward" else 1)
            jobs.append((graph, torch.cuda.Stream(), products, expected, a, b))
        eager = torch.empty_like(products)
        for _ in range(5):
            for graph, stream, *_ in jobs:
                with torch.cuda.stream(stream):
                    graph.replay()
            with torch.cuda.stream(main):
                multiply(a, b, eager)
            torch.cuda.synchronize()
            assert all(close(job[2], job[3]) for job in jobs) and close(eager, expected)
        """,
        where=where,
    )


@pytest.mark.cuda
def test_a_capture_leaves_other_threads_theirs(run):
    run(
        """
        a @ b
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(torch.mm, a, b).result().cpu()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                product = a @ b
            assert [w.graph for w in workspaces()] == [None, graph.pool()]
            allocated = torch.cuda.memory_allocated()
            torch._C._cuda_clearCublasWorkspaces()
            assert torch.cuda.memory_allocated() == allocated - workspaces()[0].nbytes
        """
    )


@pytest.mark.gpu
@needs_failed_captures_released
def test_that_of_a_failed_capture_is_freed_and_a_mem_pool_gets_none(run):
    run(
        """
        pool, stream = torch.cuda.MemPool(), torch.cuda.Stream()
        with torch.cuda.use_mem_pool(pool):
            a @ b
        assert sum(segment["allocated_size"] for segment in pool.snapshot()) == 0
        failed = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream), pytest.raises(RuntimeError):
            with torch.cuda.graph(failed, stream=stream):
                (a @ b).sum().item()
        del failed
        gc.collect()
        torch.cuda.empty_cache()
        assert workspaces() == []
        with torch.cuda.stream(stream):
            assert close(a @ b, expected)
        """
    )


@pytest.mark.gpu
@pytest.mark.parametrize("unified", [0, 1])
def test_sizes_and_determinism_are_as_configured_and_the_exit_is_clean(unified):
    done = run_python(
        PREAMBLE
        + textwrap.dedent(
            """
            torch.use_deterministic_algorithms(True)
            first, graph, ready = a @ b, torch.cuda.CUDAGraph(), threading.Event()
            assert [w.nbytes for w in workspaces()] == [8 * MIB]
            with torch.cuda.graph(graph):
                second, third = a @ b, torch.addmm(torch.zeros_like(first[0]), a, b)
            graph.replay()
            assert torch.equal(first, second) and close(third, expected)
            threading.Thread(target=lambda: (a @ b, ready.set(), time.sleep(999)), daemon=True).start()
            ready.wait()
            """
        ),
        CUBLAS_WORKSPACE_CONFIG=":4096:2",
        TORCH_CUBLASLT_UNIFIED_WORKSPACE=unified,
    )
    assert "torch_ipcrc:" not in done.stderr and "rror" not in done.stderr


@pytest.mark.cuda
def test_switched_off_they_are_pytorchs():
    run_python(
        PREAMBLE
        + textwrap.dedent(
            """
            a @ b
            torch.cuda.empty_cache()
            assert workspaces() == [] and torch.cuda.memory_allocated() > start
            clear()
            assert torch.cuda.memory_allocated() == start
            """
        ),
        TORCH_IPCRC_CUBLAS=0,
    )
