"""Small things that programs can see of the stock allocator, and count on."""

import os
import re
import subprocess

import pytest
import torch
from peers import run_python

pytestmark = pytest.mark.cuda

PREAMBLE = """
import ctypes, threading, pytest
from torch.cuda import memory
from torch_ipcrc._build._toolchain import loaded_library

def trace():
    return memory._snapshot()["device_traces"][0]
"""

HOOK = """
#include <dlfcn.h>
#include <stddef.h>
size_t seen;
int cudaMalloc(void** block, size_t size) {
  void* next = dlsym(RTLD_NEXT, "cudaMalloc");
  if (!next) next = dlsym(dlopen(RUNTIME, RTLD_NOW), "cudaMalloc");
  seen += size;
  return ((int (*)(void**, size_t))next)(block, size);
}
"""


def test_the_out_of_memory_text_begins_as_stocks():
    source = """
        import torch
        torch.cuda.set_per_process_memory_fraction(0.01)
        for size in 4 << 30, 1 << 61:
            try:
                torch.empty(size, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError as error:
                print(error)
        """
    stock, ours = (
        # The free memory differs between runs, and only stock asks NVML about processes.
        re.sub(r"which [\d.]+|(Process|Including)\b.*? in use\. ", "", run_python(text).stdout)
        for text in (source, source.replace("import torch", "import torch, torch_ipcrc"))
    )
    beginnings = [line.split(" If reserved but")[0] for line in stock.splitlines()]
    assert "reserved by PyTorch but unallocated." in beginnings[0]
    for line, beginning in zip(ours.splitlines(), beginnings, strict=True):
        assert line.startswith(beginning)


def test_history_has_the_time_and_metadata_of_the_thread_that_acted(run):
    run(
        """
        memory._record_memory_history(context=None)
        sizes = {name: 512 * (i + 1) for i, name in enumerate("abcd")}

        def work(name):
            memory._set_memory_metadata(name)
            for _ in range(500):
                torch.empty(sizes[name], dtype=torch.uint8, device="cuda")

        threads = [threading.Thread(target=work, args=(name,)) for name in sizes]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        entries = [entry for entry in trace() if entry["action"] == "alloc"]
        assert len(entries) == 2000
        assert all(sizes[entry["user_metadata"]] == entry["size"] for entry in entries)
        times = [entry["time_us"] for entry in entries]
        assert times == sorted(times)
        """
    )


def test_a_snapshot_shows_only_in_later_ones_and_an_emptying_has_its_stack(run):
    run(
        """
        memory._record_memory_history(stacks="python")
        filled(1, "cuda")
        assert trace()[-1]["action"] == "free_completed"
        assert trace()[-1]["action"] == "snapshot"

        def tidy_up():
            torch.cuda.empty_cache()

        tidy_up()
        last = trace()[-1]
        assert last["action"] == "segment_unmap"
        assert "tidy_up" in [frame["name"] for frame in last["frames"]]
        """
    )


def test_each_emptying_counts_as_one_wait_for_all_streams(run):
    run(
        """
        filled(1, "cuda").record_stream(torch.cuda.Stream())
        for count in range(3):
            assert torch.cuda.memory_stats()["num_sync_all_streams"] == count
            torch.cuda.empty_cache()
        """
    )


def test_a_raw_block_is_not_counted_while_caching_is_off(run):
    run(
        """
        cached = memory.caching_allocator_alloc(MIB)
        memory.caching_allocator_enable(False)
        uncached = [memory.caching_allocator_alloc(MIB) for _ in range(2)]
        assert torch.cuda.memory_allocated() == MIB
        memory.caching_allocator_delete(cached)
        memory.caching_allocator_delete(uncached[0])
        memory.caching_allocator_enable(True)
        memory.caching_allocator_delete(uncached[1])
        assert torch.cuda.memory_allocated() == 0
        """
    )


def test_a_kept_cublas_handle_works_after_its_workspace_is_given_up(run):
    run(
        """
        os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
        a, b = torch.ones(64, 65536, device="cuda"), torch.ones(65536, 64, device="cuda")
        product = torch.zeros(64, 64, device="cuda")
        handle, pointer = ctypes.c_void_p(torch.cuda.current_blas_handle()), ctypes.c_void_p
        assert len(ipcrc.cublas.workspaces()) == 1
        torch.cuda.empty_cache()
        assert ipcrc.cublas.workspaces() == []
        one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
        operands = pointer(b.data_ptr()), 64, pointer(a.data_ptr()), 65536
        multiply = ctypes.CDLL(None if standin.ACTIVE else loaded_library("libcublas")).cublasSgemm_v2
        assert multiply(handle, 0, 0, 64, 64, 65536, one, *operands, zero, pointer(product.data_ptr()), 64) == 0
        torch.cuda.synchronize()
        assert standin.ACTIVE or holds(product, 65536)
        """
    )


def test_a_preloaded_cuda_malloc_hook_sees_every_tensor_and_that_is_said_once(tmp_path):
    hook, runtime = tmp_path / "hook.so", f"libcudart.so.{torch.version.cuda.split('.')[0]}"
    command = ["cc", "-shared", "-fPIC", f'-DRUNTIME="{runtime}"', "-xc", "-", "-o", hook, "-ldl"]
    subprocess.run(command, input=HOOK, text=True, check=True)
    done = run_python(
        """
        import ctypes, torch, torch_ipcrc as ipcrc
        seen = ctypes.c_size_t.in_dll(ctypes.CDLL(None), "seen")
        plain = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            pooled = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        assert seen.value == torch.cuda.memory_reserved() == 128 << 20
        assert not ipcrc.is_installed()
        ours = ipcrc.empty(4, device="cuda").fill_(3)
        assert ipcrc.receive(ipcrc.share(ours)).tolist() == [3] * 4
        del pooled, pool
        """,
        LD_PRELOAD=f"{hook} {os.environ.get('LD_PRELOAD', '')}",
    )
    assert done.stderr.count(f"{hook} takes over cudaMalloc") == 1
