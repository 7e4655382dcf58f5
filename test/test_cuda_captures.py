"""Captures that are not plain: they leave their pool, fail, race, or are begun through CUDA."""

import pytest

pytestmark = pytest.mark.cuda

PREAMBLE = """
import concurrent.futures, contextlib, ctypes, gc, threading, pytest
from libcuda import call, output_of
from torch_ipcrc.cublas import workspaces

# Torch 2.15 and later keep workspaces between operations only if they are told to.
os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = globals().get("cached", "0")
stream = torch.cuda.Stream()
a, b = torch.ones(64, 65536, device="cuda"), torch.ones(65536, 64, device="cuda")
product = torch.zeros(64, 64, device="cuda")
holds(filled(0, "cuda").copy_(filled(1, "cuda")).add_(1), 2)
torch.cuda.synchronize()

def product_is_right():
    '''The stand-in computes no product. It faults if the workspace is unmapped.'''
    torch.cuda.synchronize()
    return standin.ACTIVE or holds(product, 65536)

class ForeignGraph:
    def __enter__(self):
        self.stream = torch.cuda.current_stream()
        call("cuStreamBeginCapture_v2", self.stream, 2)
        return self

    def __exit__(self, *_):
        self.graph = ctypes.c_void_p()
        call("cuStreamEndCapture", self.stream, ctypes.byref(self.graph))
        self.executable = output_of("cuGraphInstantiateWithFlags", self.graph, 0)

    def replay(self):
        call("cuGraphLaunch", self.executable, self.stream)

    def destroy(self):
        call("cuGraphExecDestroy", self.executable)
        call("cuGraphDestroy", self.graph)

def reserved_after_emptying():
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
"""


@pytest.mark.parametrize("into", ["use_mem_pool(other)", "stream(stream)"])
def test_a_graph_that_leaves_its_pool_to_multiply_keeps_its_workspace(run, into):
    run(
        """
        graph, pool, other = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.cuda.MemPool()
        with torch.cuda.stream(stream):
            a @ b
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            torch._C._cuda_endAllocateToPool(0, pool)
            with eval("torch.cuda." + into):
                torch.mm(a, b, out=product)
                torch.cuda.empty_cache()
            torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
        assert [w.graph for w in workspaces()] == [pool]
        del other
        torch.cuda.empty_cache()
        graph.replay()
        assert product_is_right()
        """,
        into=into,
        cached="1",
    )


def test_a_stream_that_multiplies_and_then_joins_a_capture_brings_no_workspace_along(run):
    run(
        """
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        a @ b
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            with torch.cuda.stream(side):
                torch.mm(a, b, out=product)
                side.wait_stream(stream)
                torch.mm(a, b, out=product)
            stream.wait_stream(side)
        torch.cuda.synchronize()
        product.fill_(0)
        torch.cuda.empty_cache()
        graph.replay()
        assert product_is_right()
        """,
        cached="1",
    )


@pytest.mark.parametrize(
    ("multiply", "cached"),
    [
        ("torch.mm(a, b, out=product)", "0"),
        ("torch.mm(a, b, out=product)", "1"),
        ("torch.addmm(bias, a, b, out=product)", "1"),
    ],
)
def test_a_foreign_graph_that_allocates_nothing_keeps_its_workspace(run, multiply, cached):
    run(
        """
        bias = torch.zeros(64, device="cuda")
        before = reserved_after_emptying()
        with torch.cuda.stream(stream):
            eval(multiply)
            with ForeignGraph() as graph:
                eval(multiply)
            eval(multiply)
        torch.cuda.synchronize()
        product.fill_(0)
        assert reserved_after_emptying() > before
        junk = overwrite_free_memory("cuda")
        graph.replay()
        assert product_is_right() and all(holds(one, -1) for one in junk)
        del junk
        graph.destroy()
        eventually(lambda: reserved_after_emptying() <= before)
        """,
        multiply=multiply,
        cached=cached,
    )


@pytest.mark.parametrize("warmed_up", [False, True])
def test_a_foreign_graphs_temporaries_are_given_to_no_later_tensor(run, warmed_up):
    run(
        """
        def step():
            result.copy_(filled(5, "cuda", 64 * MIB)[: len(result)])

        with torch.cuda.stream(stream):
            result = filled(0, "cuda")
            if warmed_up:
                step()
            with ForeignGraph() as graph:
                step()
            later = [filled(7, "cuda", size * MIB) for size in (128, 64, 32)]
            torch.cuda.empty_cache()
            result.fill_(0)
            graph.replay()
            assert holds(result, 5) and all(holds(one, 7) for one in later)
        """,
        warmed_up=warmed_up,
    )


def test_a_foreign_graphs_small_temporaries_come_back_after_a_sleep(run):
    run(
        """
        result = filled(0, "cuda", 4096)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            filled(0, "cuda", 4096)
            with ForeignGraph() as graph:
                result.copy_(filled(5, "cuda", 4096))
            ipcrc.sleep()
            assert torch.cuda.memory_reserved() == 0
            ipcrc.wake()
            graph.replay()
            assert holds(result, 5)
        """
    )


def test_emptying_the_cache_breaks_no_foreign_capture_of_another_thread(run):
    run(
        """
        x, source = filled(0, "cuda"), filled(7, "cuda")
        filled(1, "cuda", 64 * MIB)
        torch.cuda.synchronize()
        before = torch.cuda.memory_reserved()
        with concurrent.futures.ThreadPoolExecutor() as threads, torch.cuda.stream(stream):
            with ForeignGraph() as graph:
                x.copy_(source)
                assert threads.submit(reserved_after_emptying).result() < before
            graph.replay()
            assert holds(x, 7)
        """
    )


def test_a_foreign_graph_keeps_the_pinned_block_that_it_copies(run):
    run(
        """
        source, target = torch.full((1024,), 7, dtype=torch.int32).pin_memory(), filled(0, "cuda", 4096)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            with ForeignGraph() as graph:
                target.copy_(source, non_blocking=True)
            del source
            junk = [torch.full((1024,), -1, dtype=torch.int32).pin_memory() for _ in range(8)]
            graph.replay()
            assert holds(target, 7)
        """
    )


def test_a_free_on_another_thread_is_no_node_of_a_stream_that_joins(run):
    run(
        """
        side, graph, count = torch.cuda.Stream(), torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
        x, dropped = filled(0, "cuda"), [filled(0, "cuda") for _ in range(2)]
        dropped[0].record_stream(stream), dropped[1].record_stream(side)
        torch.cuda.synchronize()
        with concurrent.futures.ThreadPoolExecutor() as threads, torch.cuda.graph(graph, stream=stream):
            side.wait_stream(stream)
            threads.submit(dropped.clear).result()
            x.add_(1)
            stream.wait_stream(side)
        call("cuGraphGetNodes", graph.raw_cuda_graph(), None, ctypes.byref(count))
        assert count.value == 1
        torch.cuda.synchronize()
        stats = torch.cuda.memory_stats()
        assert stats["active.all.current"] == stats["allocation.all.current"]
        """
    )


def test_other_threads_free_while_captures_begin_and_end(run):
    run(
        """
        x, stop, count = filled(0, "cuda"), threading.Event(), ctypes.c_size_t()
        torch.cuda.synchronize()

        def free_blocks():
            with torch.cuda.stream(torch.cuda.Stream()):
                while not stop.is_set():
                    torch.empty(512, device="cuda").record_stream(stream)

        sys.setswitchinterval(1e-4)
        with concurrent.futures.ThreadPoolExecutor() as threads, torch.cuda.stream(stream):
            freeing = [threads.submit(free_blocks) for _ in range(2)]
            try:
                for _ in range(100 if standin.ACTIVE else 3000):
                    graph = torch.cuda.CUDAGraph(keep_graph=True)
                    graph.capture_begin(capture_error_mode="thread_local")
                    x.add_(1)
                    graph.capture_end()
                    call("cuGraphGetNodes", graph.raw_cuda_graph(), None, ctypes.byref(count))
                    assert count.value == 1
            finally:
                stop.set()
        [one.result() for one in freeing]
        """
    )


@pytest.mark.parametrize("thread_ends", [False, True])
@pytest.mark.parametrize("allocates", [False, True])
def test_a_capture_that_failed_in_another_thread_freezes_nothing(run, thread_ends, allocates):
    run(
        """
        graph, threads = torch.cuda.CUDAGraph(), concurrent.futures.ThreadPoolExecutor(1)

        def capture():
            with pytest.raises(RuntimeError), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                if allocates:
                    filled(1, "cuda")
                torch.cuda.current_stream().synchronize()

        before = reserved_after_emptying()
        threads.submit(capture).result()
        if thread_ends:
            threads.shutdown()
        filled(2, "cuda", 256 * MIB).record_stream(stream)
        eventually(lambda: reserved_after_emptying() < before + 64 * MIB)
        """,
        thread_ends=thread_ends,
        allocates=allocates,
    )


@pytest.mark.parametrize("allocates", [False, True])
def test_a_capture_may_fail_on_a_stream_that_is_then_destroyed(run, allocates):
    run(
        """
        handle, graph = output_of("cuStreamCreate", 1), torch.cuda.CUDAGraph()
        before, own = reserved_after_emptying(), torch.cuda.ExternalStream(handle)
        with torch.cuda.stream(own), pytest.raises(RuntimeError), torch.cuda.graph(graph, stream=own):
            if allocates:
                filled(1, "cuda")
            own.synchronize()
        call("cuStreamDestroy_v2", handle)
        assert holds(filled(2, "cuda", 256 * MIB), 2)
        eventually(lambda: reserved_after_emptying() < before + 64 * MIB, within_s=5)
        """,
        allocates=allocates,
    )


def test_graphs_that_come_and_go_pin_no_more_and_more(run):
    run(
        """
        target = filled(0, "cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(20):
                source, graph = torch.empty_like(target, device="cpu", pin_memory=True), torch.cuda.CUDAGraph()
                graph.capture_begin()
                target.copy_(source, non_blocking=True)
                graph.capture_end()
                graph.replay(), stream.synchronize()
                del source, graph
                time.sleep(0.01)
        assert ipcrc.pinned.stats()["reserved_bytes"] < 10 * target.nbytes
        """
    )


def test_a_pinned_block_that_a_capture_never_copied_is_reused_by_its_pool(run):
    run(
        """
        first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        target = torch.empty(8, device="cuda")
        pin = lambda: torch.empty(8, pin_memory=True)
        with torch.cuda.graph(first):
            unused = pin().data_ptr()
            assert pin().data_ptr() == unused
            target.fill_(0)
        assert pin().data_ptr() != unused
        with torch.cuda.graph(second, pool=first.pool()):
            copied = pin()
            assert copied.data_ptr() == unused
            target.copy_(copied, non_blocking=True)
            del copied
            assert pin().data_ptr() != unused
        """
    )
