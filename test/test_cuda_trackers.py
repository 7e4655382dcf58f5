"""Trace trackers that register segments. Each test has a process of its own."""

import subprocess
from pathlib import Path

import pytest
import torch
from peers import run_python

from torch_ipcrc._build import _toolchain

pytestmark = pytest.mark.cuda

PREAMBLE = """
import ctypes, gc

def growth_over_holes():
    '''MiB by which a block grows the heap, when two free blocks together would hold it.'''
    blocks = [filled(0, "cuda", 8 * MIB) for _ in range(4)]
    del blocks[::2]
    before = torch.cuda.memory_reserved()
    filled(0, "cuda", 16 * MIB)
    return (torch.cuda.memory_reserved() - before) // MIB
"""


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    library, folder = tmp_path_factory.mktemp("hooks") / "hooks.so", Path(torch.__file__).parent
    command = [_toolchain.compiler_command(), "-std=c++20", "-shared", "-fPIC", "-o", library]
    command += [
        f"-isystem{path}" for path in (folder / "include", *_toolchain.cuda_include_folders())
    ]
    command += [
        Path(__file__).with_name("tracker_hooks.cpp"),
        f"-L{folder}/lib",
        "-lc10",
        "-lc10_cuda",
    ]
    subprocess.run(command, check=True)
    return str(library)


def test_nccls_hook_registers_only_fixed_segments_and_extents_still_move(run, hooks):
    run(
        """
        hooks, pool, graph = ctypes.CDLL(hooks), torch.cuda.MemPool(), torch.cuda.CUDAGraph()
        early = filled(1, "cuda", 64 * MIB)
        with torch.cuda.graph(graph):
            captured = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
        with torch.cuda.use_mem_pool(pool):
            first = filled(2, "cuda", 12 * MIB)
        hooks.attach_as_nccl()
        assert hooks.registered_mib() == 12
        assert sum(s["total_size"] for s in torch.cuda.memory_snapshot()) >= 108 * MIB

        assert growth_over_holes() == 0 and hooks.events_heard() == 0
        torch.cuda.memory._record_memory_history(context=None)
        with torch.cuda.use_mem_pool(pool):
            second = filled(3, "cuda", 14 * MIB)
        assert (hooks.registered_mib(), hooks.events_heard()) == (26, 1)
        torch.cuda.memory._record_memory_history(None)

        del early, captured, graph, first, second, pool
        gc.collect(), torch.cuda.empty_cache()
        assert hooks.registered_mib() == 0
        """,
        hooks=hooks,
    )


def test_another_librarys_tracker_sees_every_segment_and_no_extent_moves(run, hooks):
    run(
        """
        hooks, early = ctypes.CDLL(hooks), filled(1, "cuda", 64 * MIB)
        hooks.attach_as_another_library()
        assert hooks.registered_mib() == 64
        assert growth_over_holes() == 16 and hooks.events_heard() > 0
        """,
        hooks=hooks,
    )


@pytest.mark.gpu
def test_extents_still_move_in_an_nccl_job(tmp_path):
    done = run_python(
        "from peers import *"
        + PREAMBLE
        + f"""
import torch.distributed as dist
device = torch.device("cuda", 0)
early = filled(1, "cuda", 64 * MIB)
dist.init_process_group("nccl", "file://{tmp_path}/store", rank=0, world_size=1, device_id=device)
dist.all_reduce(early)
backend, pool = dist.group.WORLD._get_backend(device), torch.cuda.MemPool()
backend.register_mem_pool(pool)
assert growth_over_holes() == 0
backend.deregister_mem_pool(pool)
dist.destroy_process_group()
""",
        NCCL_SOCKET_IFNAME="lo",
    )
    assert "tracker failed" not in done.stderr
