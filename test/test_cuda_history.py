"""Snapshots, history, the profiler and observers. Each test has a process of its own."""

import pytest
from peers import run_python

pytestmark = pytest.mark.cuda


def test_a_snapshot_has_stacks_and_loads_in_the_visualiser(spawn):
    spawn().run(
        """
        import pickle
        from torch.cuda import _memory_viz, memory
        memory._record_memory_history(stacks="python")
        memory._set_memory_metadata("a note")
        kept = filled(1, "cuda")
        filled(2, "cuda", 1000)
        torch.cuda.empty_cache()
        snapshot = pickle.loads(pickle.dumps(memory._snapshot()))

        [segment] = snapshot["segments"]
        [block] = segment["blocks"]
        assert (block["address"], block["state"]) == (kept.data_ptr(), "active_allocated")
        assert "filled" in [frame["name"] for frame in block["frames"]]
        trace = snapshot["device_traces"][0]
        assert [entry["action"] for entry in trace] == [
            "segment_map", "alloc", "segment_map", "alloc", "free_requested", "free_completed",
            "segment_unmap",
        ]
        assert (trace[3]["size"], trace[3]["user_metadata"]) == (1000, "a note") and trace[4]["frames"]
        assert abs(trace[0]["time_us"] / 1e6 - time.time()) < 60

        assert "total_allocated: 4.0MiB" in _memory_viz.segsum(snapshot)
        assert "7 entries" in _memory_viz.trace(snapshot)
        assert "filled" in _memory_viz.memory(snapshot, format_flamegraph=lambda text: text)
        assert "<html>" in _memory_viz.trace_plot(snapshot) and "<html>" in _memory_viz.segment_plot(snapshot)
        """
    )


def test_history_keeps_the_newest_entries_skips_what_it_is_told_to_and_stops(spawn):
    spawn().run(
        """
        from torch.cuda import memory
        memory._record_memory_history(context=None, max_entries=3, skip_actions=["free_requested", "free_completed", "snapshot"])
        for size in range(1, 9):
            torch.empty(size, dtype=torch.uint8, device="cuda")
        assert [entry["size"] for entry in memory._snapshot()["device_traces"][0]] == [6, 7, 8]
        assert torch._C._cuda_isHistoryEnabled()
        memory._record_memory_history(None)
        torch.empty(1, device="cuda")
        assert memory._snapshot()["device_traces"][0] == [] and not torch._C._cuda_isHistoryEnabled()
        """
    )


def test_the_profiler_sees_allocations_and_frees(spawn):
    spawn().run(
        """
        from torch.profiler import ProfilerActivity, profile
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
            torch.empty(MIB, device="cuda")
        sizes = [e.nbytes() for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
        assert sizes == [4 * MIB, -4 * MIB]
        """
    )


def test_the_sanitizers_callbacks_see_allocations_and_frees(spawn):
    spawn().run(
        """
        from torch.cuda import _gpu_trace
        torch._C._activate_gpu_trace()
        seen = []
        _gpu_trace.register_callback_for_memory_allocation(seen.append)
        _gpu_trace.register_callback_for_memory_deallocation(seen.append)
        address = torch.empty(8, device="cuda").data_ptr()
        assert seen == [address, address]
        """
    )


def test_an_observer_hears_of_running_out_and_can_take_a_snapshot(spawn):
    spawn().run(
        """
        import pytest
        torch.cuda.memory._record_memory_history(stacks="python")
        heard = []
        torch._C._cuda_attach_out_of_memory_observer(
            lambda device, size, *_: heard.append((device, size, torch.cuda.memory._snapshot()))
        )
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**42, dtype=torch.uint8, device="cuda")
        [(device, size, snapshot)] = heard
        assert (device, size, snapshot["device_traces"][0][0]["action"]) == (0, 2**42, "oom")
        """
    )


@pytest.mark.gpu
def test_nccl_registers_a_pools_segments_through_its_trace_tracker(tmp_path):
    done = run_python(
        f"""
        from peers import *
        import torch.distributed as dist
        device = torch.device("cuda", 0)
        dist.init_process_group("nccl", "file://{tmp_path}/store", rank=0, world_size=1, device_id=device)
        backend, pool = dist.group.WORLD._get_backend(device), torch.cuda.MemPool()
        backend.register_mem_pool(pool)
        with torch.cuda.use_mem_pool(pool):
            tensor = filled(3, "cuda", 32 * MIB)
        dist.all_reduce(tensor)
        assert holds(tensor, 3)
        # This raises for a segment that the tracker did not register.
        backend.deregister_mem_pool(pool)
        dist.destroy_process_group()
        """,
        NCCL_SOCKET_IFNAME="lo",
    )
    assert "tracker failed" not in done.stderr


@pytest.mark.gpu
def test_with_nccl_registering_everything_each_segment_is_fixed(tmp_path):
    done = run_python(
        f"""
        from peers import *
        import torch.distributed as dist
        early = filled(1, "cuda", 300 * MIB)
        dist.init_process_group("nccl", "file://{tmp_path}/store", rank=0, world_size=1)
        dist.all_reduce(early)
        dist.all_reduce(late := filled(2, "cuda", 300 * MIB))
        assert [s["is_expandable"] for s in torch.cuda.memory_snapshot()] == [False, False]
        torch.cuda.synchronize()
        del early, late
        torch.cuda.empty_cache()
        dist.destroy_process_group()
        """,
        NCCL_SOCKET_IFNAME="lo",
        TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=1,
    )
    assert "tracker failed" not in done.stderr
