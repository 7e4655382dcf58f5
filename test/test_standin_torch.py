"""PyTorch runs on the stand-in CUDA, with our allocator and with its own."""

import pytest
from peers import run_python

pytestmark = pytest.mark.standin

TOUR = """
import pytest, torch
from libcuda import contexts, held

def values(tensor):
    return set(tensor.cpu().flatten().tolist())

assert torch.cuda.device_count() == 2 and contexts() == []
x = torch.arange(1000).to("cuda:1")
assert torch.equal(x.clone().cpu(), torch.arange(1000)) and contexts() == [1]
assert torch.equal(x.to("cuda:0").cpu(), torch.arange(1000)) and contexts() == [0, 1]
assert torch.cuda.memory_allocated(1) == 8192 and torch.cuda.memory_snapshot()

pinned = torch.zeros(1000, dtype=torch.int64).pin_memory()
assert pinned.is_pinned() and not torch.zeros(1).is_pinned()
with held(torch.cuda.current_stream(1)):
    pinned.copy_(x, non_blocking=True)
    assert values(pinned) == {0} and not torch.cuda.current_stream(1).query()
torch.cuda.synchronize(1)
assert torch.equal(pinned, torch.arange(1000))

a, graph = torch.ones(64, 64, device="cuda"), torch.cuda.CUDAGraph()
a @ a, torch.addmm(a[0], a, a)
with torch.cuda.graph(graph):
    b = a.clone() + 2
    a @ a
a.fill_(5)
graph.replay()
assert values(b) == {7} and values(a.zero_()) == {0}

pool = torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool):
    inside = torch.empty(8, device="cuda")
assert len(pool.snapshot()) == 1
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(2**34, device="cuda")
print(torch.cuda.get_allocator_backend())
"""


@pytest.mark.parametrize("expandable", [False, True])
def test_the_stock_allocator_runs(expandable):
    done = run_python(
        TOUR + "assert 'torch_ipcrc' not in __import__('sys').modules",
        PYTORCH_ALLOC_CONF=f"expandable_segments:{expandable}",
    )
    assert done.stdout == "native\n"


def test_our_allocator_runs(spawn):
    spawn().run(TOUR + "assert ipcrc.is_installed()")
