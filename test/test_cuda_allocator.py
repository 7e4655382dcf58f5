"""The heap as PyTorch's CUDA allocator. Each test has a process of its own, with an empty heap."""

import pytest
from peers import MIB, filled

pytestmark = pytest.mark.gpu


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
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate 200"):
            torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_stats()["num_ooms"] == 1
        """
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


def test_a_block_over_several_extents_is_one_tensor_on_both_sides(spawn):
    tensor = filled(3, "cuda", 2500 * MIB)
    assert spawn().get("t.min().item(), t.max().item(), t[-1].cpu().item()", t=tensor) == (3, 3, 3)


def test_a_replay_never_writes_into_an_eager_tensor(spawn):
    spawn().run(
        """
        x, graph, stream = filled(1, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            y = (x + 1) * 3
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            junk = overwrite_free_memory("cuda")
        graph.replay()
        assert holds(y, 6) and all(holds(tensor, -1) for tensor in junk)
        del x, y, graph, junk
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        """
    )
