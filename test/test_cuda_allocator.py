"""The heap as PyTorch's CUDA allocator. Each test has a process of its own, with an empty heap."""

import pytest
from peers import MIB, filled, run_python

pytestmark = pytest.mark.cuda


def test_statistics_are_exact(spawn):
    spawn().run(
        """
        small, large = (torch.empty(n, dtype=torch.uint8, device="cuda") for n in (1000, 64 * MIB))
        del large
        stats = torch.cuda.memory_stats()
        assert stats["allocated_bytes.small_pool.current"] == 1024
        assert stats["requested_bytes.all.current"] == 1000
        assert stats["allocated_bytes.large_pool.freed"] == 64 * MIB
        assert stats["allocation.all.peak"] == 2
        assert torch.accelerator.max_memory_allocated() == 64 * MIB + 1024
        assert torch.cuda.memory_reserved() == 66 * MIB
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        assert torch.cuda.max_memory_allocated() == 1024
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0
        del small
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0 and "Allocated memory" in torch.cuda.memory_summary()
        """
    )


def test_running_out_is_catchable_and_comes_only_after_reclaiming(spawn):
    owner, holder = spawn(), spawn()
    owner.run(
        """
        import pytest
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(300 * MIB / total)
        with torch.cuda.stream(torch.cuda.Stream()):
            filled(1, "cuda", 200 * MIB)
        """
    )
    holder.run("t = ipcrc.receive(k)", k=owner.get("ipcrc.share(filled(7, 'cuda', 200 * MIB))"))
    owner.run(
        """
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate 200") as raised:
            torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
        assert f"process {holder} holds 200 MiB" in str(raised.value)
        assert torch.cuda.memory_stats()["num_ooms"] == 1
        """,
        holder=holder.pid,
    )
    holder.kill()
    assert owner.get("holds(filled(1, 'cuda', 200 * MIB), 1)")


def test_more_than_the_gpu_has_is_an_error_that_leaves_nothing_reserved(spawn):
    spawn().run(
        """
        import pytest
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**42, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() == 0 and holds(filled(1, "cuda"), 1)
        """
    )


def test_record_stream_holds_a_block_back(spawn):
    spawn().run(
        """
        side, tensor = torch.cuda.Stream(), filled(7, "cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            busy(1)
            copy = tensor.clone()
        tensor.record_stream(side)
        address = tensor.data_ptr()
        del tensor
        junk = filled(-1, "cuda")
        torch.cuda.synchronize()
        assert holds(copy, 7) and junk.data_ptr() != address
        assert filled(0, "cuda").data_ptr() == address
        """
    )


@pytest.mark.gpu
def test_a_block_over_several_extents_is_one_tensor_on_both_sides(spawn):
    tensor = filled(3, "cuda", 2500 * MIB)
    assert spawn().get("t.min().item(), t.max().item(), t[-1].cpu().item()", t=tensor) == (3, 3, 3)


@pytest.mark.gpu
def test_an_extent_moves_under_a_busy_stream_without_a_wait_or_a_wrong_byte(spawn):
    spawn().run(
        """
        filled(0, "cuda", 8).min(), busy(0)
        pairs = [(filled(i, "cuda", 64 * MIB), filled(i, "cuda")) for i in range(4)]
        freed, kept = map(list, zip(*pairs))
        # Loading a kernel can outlast the sleep on a busy machine.
        freed[0].min(), freed[0].max()
        del pairs
        busy(4)
        seen = [(tensor.min(), tensor.max()) for tensor in freed]
        before = torch.cuda.memory_reserved()
        del freed
        large = filled(-1, "cuda", 256 * MIB)
        assert not torch.cuda.current_stream().query()
        assert torch.cuda.memory_reserved() == before
        assert [(int(low), int(high)) for low, high in seen] == [(i, i) for i in range(4)]
        assert holds(large, -1) and all(holds(tensor, i) for i, tensor in enumerate(kept))
        """
    )


def test_the_device_allocator_does_not_take_pinned_memory_for_its_own(spawn):
    spawn().run(
        """
        import pytest
        pinned = torch.full((1024,), 7, dtype=torch.int32, pin_memory=True)
        torch.cuda.memory._record_memory_history(context=None)
        with pytest.raises(RuntimeError, match="invalid device pointer"):
            torch.cuda.caching_allocator_delete(pinned.data_ptr())
        if hasattr(torch._C, "_cuda_annotateMemory"):
            with pytest.raises(RuntimeError):
                torch._C._cuda_annotateMemory(pinned.data_ptr(), "a note")
        assert torch.cuda.memory._snapshot()["segments"] == []
        torch.zeros(1024, pin_memory=True)
        assert holds(pinned, 7)
        """
    )


def test_raw_allocations_and_dlpack(spawn):
    spawn().run(
        """
        import pytest
        block = torch.cuda.caching_allocator_alloc(1000, stream=torch.cuda.Stream())
        assert torch.cuda.memory_allocated() == 1024
        torch.cuda.caching_allocator_delete(block)
        with pytest.raises(RuntimeError, match="invalid device pointer"):
            torch.cuda.caching_allocator_delete(block)
        view = torch.from_dlpack(filled(7, "cuda"))
        junk = overwrite_free_memory("cuda")
        assert holds(view, 7)
        del view, junk
        assert torch.cuda.memory_allocated() == 0
        """
    )


@pytest.mark.gpu
def test_cudnn_benchmarking_gets_its_workspaces(spawn):
    spawn().run(
        """
        torch.backends.cudnn.benchmark = True
        x, weight = torch.randn(8, 16, 32, 32), torch.randn(32, 16, 3, 3)
        got = torch.conv2d(x.cuda(), weight.cuda()).cpu()
        torch.testing.assert_close(got, torch.conv2d(x, weight), atol=0.1, rtol=0.01)
        """
    )


def test_caching_can_be_switched_off(spawn):
    spawn().run(
        """
        cached = torch.ones(4, device="cuda")
        torch.cuda.memory.caching_allocator_enable(False)
        uncached = cached * 2
        assert holds(uncached, 2) and torch.cuda.memory_allocated() == 512
        del cached
        torch.cuda.memory.caching_allocator_enable(True)
        del uncached
        assert torch.cuda.memory_allocated() == 0
        """
    )


def test_a_tensor_from_a_process_without_the_package_opens():
    run_python(
        '''
        from peers import *
        import pickle
        sender = subprocess.Popen(
            python_command("""
                import sys, torch, torch.multiprocessing
                from multiprocessing.reduction import ForkingPickler
                tensor = torch.full((8,), 7, device="cuda")
                print(bytes(ForkingPickler.dumps(tensor)).hex(), flush=True)
                sys.stdin.read()
            """), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert holds(pickle.loads(bytes.fromhex(sender.stdout.readline())), 7)
        sender.communicate()
        '''
    )


@pytest.mark.parametrize(
    ("variable", "settings"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),
        ("PYTORCH_ALLOC_CONF", "expandable_segments:True,backend:native,large_segment_size_mb:32"),
        (
            "PYTORCH_CUDA_ALLOC_CONF",
            "max_split_size_mb:64,max_non_split_rounding_mb:32,garbage_collection_threshold:0.5,"
            "roundup_power2_divisions:[256:1,>:4],release_lock_on_cudamalloc:True,"
            "graph_capture_record_stream_reuse:True,pinned_use_cuda_host_register:True,"
            "pinned_num_register_threads:2,pinned_use_background_threads:True,"
            "pinned_reserve_segment_size_mb:8",
        ),
    ],
)
def test_no_stock_setting_breaks_it_and_the_fraction_is_honoured(variable, settings):
    run_python(
        """
        from peers import *
        assert ipcrc.is_installed()
        x, graph = torch.ones(8).pin_memory().cuda(non_blocking=True), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x + 1
        graph.replay()
        assert holds(y, 2) and torch.cuda.memory._snapshot()["segments"]
        assert torch.cuda.get_per_process_memory_fraction() == 0.25
        """,
        **{variable: f"{settings},per_process_memory_fraction:0.25"},
    )


def test_allocating_gives_a_new_thread_a_context(spawn):
    spawn().run(
        """
        import concurrent.futures, ctypes
        def context_after_allocating():
            torch.empty(1, device="cuda")
            context = ctypes.c_void_p()
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
            return context.value
        assert context_after_allocating() is not None
        with concurrent.futures.ThreadPoolExecutor() as threads:
            assert threads.submit(context_after_allocating).result() == context_after_allocating()
        """
    )
