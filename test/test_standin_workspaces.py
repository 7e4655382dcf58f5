"""cuBLAS workspaces, where a product's only effect is to write over the one that it was given.

test_cuda_cublas.py checks the products themselves, and so mostly needs a GPU.
"""

import pytest
from torch_faults import needs_failed_captures_released

pytestmark = pytest.mark.standin

PREAMBLE = """
import concurrent.futures, gc, pytest
from libcuda import call, output_of
from torch_ipcrc.cublas import clear, workspaces

# Without this, torch 2.15 and later keep no workspace between operations.
os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
a, out = torch.ones(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
stream, start = torch.cuda.Stream(), torch.cuda.memory_allocated()

def multiply(stream):
    with torch.cuda.stream(stream):
        torch.mm(a, a, out=out), torch.addmm(a[0], a, a, out=out)

def in_thread(work, *arguments):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(work, *arguments).result()

def are_intact(tensors):
    torch.cuda.synchronize()
    return all(holds(tensor, -1) for tensor in tensors)
"""


@pytest.mark.parametrize("give_up", ["multiply(stream), clear()", "in_thread(multiply, stream)"])
def test_one_that_is_given_up_is_not_reused_under_its_queued_product(run, give_up):
    run(
        """
        with held(stream):
            eval(give_up)
            junk = [filled(-1, "cuda", 16 * MIB) for _ in range(6)]
        assert are_intact(junk)
        """,
        give_up=give_up,
    )


def test_a_graph_keeps_its_own_through_clears_and_frees_it_at_its_end(run):
    run(
        """
        graph = torch.cuda.CUDAGraph()
        multiply(stream)
        with torch.cuda.graph(graph, stream=stream):
            multiply(stream)
        clear(), torch._C._cuda_clearCublasWorkspaces(), torch.cuda.empty_cache()
        assert {w.graph for w in workspaces()} == {graph.pool()}
        with torch.cuda.stream(stream):
            junk = overwrite_free_memory("cuda", 16 * MIB)
        graph.replay()
        assert are_intact(junk)
        del graph, junk
        eventually(lambda: workspaces() == [] and torch.cuda.memory_allocated() == start)
        """
    )


@needs_failed_captures_released
def test_that_of_a_destroyed_stream_or_a_failed_capture_is_freed(run):
    run(
        """
        own, failed = output_of("cuStreamCreate", 1), torch.cuda.CUDAGraph()
        multiply(torch.cuda.ExternalStream(own))
        call("cuStreamDestroy_v2", own)
        with torch.cuda.stream(stream), pytest.raises(RuntimeError, match="captur"):
            with torch.cuda.graph(failed, stream=stream):
                multiply(stream), stream.query()
        del failed
        gc.collect(), torch.cuda.empty_cache()
        eventually(lambda: workspaces() == [] and torch.cuda.memory_allocated() == start)
        """
    )
