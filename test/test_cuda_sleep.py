"""Sleep beside all else that a GPU does. Each test has a process of its own."""

import pytest
from peers import run_python

pytestmark = pytest.mark.cuda

PREAMBLE = """
import threading
import pytest

def sizes():
    return {one.tag: one.nbytes for one in ipcrc.regions()}
"""


def test_it_waits_for_what_every_stream_has_queued(run):
    run(
        """
        tensor, stream = filled(1, "cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        threading.Timer(0.2, hold(stream)).start()
        with torch.cuda.stream(stream):
            tensor.fill_(2)
        ipcrc.sleep(), ipcrc.wake()
        assert holds(tensor, 2)
        """
    )


def test_a_graph_sleeps_with_its_region_and_replays_after(run):
    run(
        """
        x, graph = filled(1, "cuda"), torch.cuda.CUDAGraph()
        with ipcrc.region("graphs", keep=False), torch.cuda.graph(graph):
            y = (x + 1) * 3
            for call in ipcrc.sleep, lambda: ipcrc.sleep("graphs"):
                with pytest.raises(RuntimeError, match="would break the CUDA graph that is being captured"):
                    call()
        assert sizes()["graphs"] >= 2 * x.nbytes
        assert ipcrc.sleep("graphs") >= 2 * x.nbytes
        torch.cuda.empty_cache()
        junk = overwrite_free_memory("cuda")
        ipcrc.wake("graphs")
        graph.replay()
        assert holds(y, 6) and all(holds(tensor, -1) for tensor in junk)
        """
    )


def test_a_pool_is_not_restored_under_its_sleeping_tensors(run):
    run(
        """
        x, graph = filled(1, "cuda"), torch.cuda.CUDAGraph()
        with ipcrc.region("graphs"), torch.cuda.graph(graph):
            y = x + 1
        graph.replay()
        checkpoint = torch._C._cuda_getCheckpointState(0, graph.pool())
        ipcrc.sleep("graphs")
        with pytest.raises(RuntimeError, match="tensors in region 'graphs' are asleep"):
            torch._C._cuda_setCheckpointPoolState(0, checkpoint, [], [])
        assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {y.data_ptr()})
        ipcrc.wake("graphs")
        assert holds(y, 2)
        """
    )


def test_a_backward_pass_allocates_in_the_region_of_its_caller(run):
    run(
        """
        made = []

        class Allocates(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x.view_as(x)

            @staticmethod
            def backward(context, gradient):
                made.append((threading.get_ident(), filled(0, "cuda", 64 * MIB)))
                return gradient

        x = torch.empty(0, device="cuda", requires_grad=True)
        with ipcrc.region("training"):
            Allocates.apply(x).backward(x.detach())
            assert sizes()["training"] == 64 * MIB and made[0][0] != threading.get_ident()
            other = threading.Thread(target=lambda: Allocates.apply(x).backward(x.detach()))
            other.start(), other.join()
        assert sizes() == {"training": 64 * MIB, "default": 64 * MIB}
        """
    )


@pytest.mark.parametrize("tags", [("first",), ()])
def test_graphs_draw_random_numbers_while_the_first_graph_sleeps(run, tags):
    run(
        """
        def captured(tag):
            graph = torch.cuda.CUDAGraph()
            with ipcrc.region(tag), torch.cuda.graph(graph):
                torch.rand(8, device="cuda")
            return graph

        first, second = captured("first"), captured("second")
        ipcrc.sleep(*tags)
        assert tags or torch.cuda.memory_reserved() == 0
        ipcrc.wake("second")
        second.replay()
        ipcrc.sleep(*tags)
        captured("third").replay()
        torch.cuda.synchronize()
        """,
        tags=tags,
    )


def test_a_profiler_may_start_inside_a_region_and_stop_outside(run):
    run(
        """
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        with ipcrc.region("weights"):
            profiler.start()
            inside = filled(1, "cuda")
        profiler.stop()
        outside = filled(1, "cuda")
        assert sizes() == {"weights": 4 * MIB, "default": 4 * MIB} and profiler.events()
        """
    )


@pytest.mark.parametrize("managed", [1, 0])
def test_products_work_while_the_region_of_the_first_one_sleeps(managed):
    run_python(
        """
        import warnings
        import torch, torch_ipcrc as ipcrc

        warnings.simplefilter("ignore")
        with ipcrc.region("weights"):
            weights = torch.ones(256, 8192, device="cuda")
            weights @ weights.t()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                weights @ weights.t()
        ipcrc.sleep()
        fresh = torch.ones(256, 8192, device="cuda")
        fresh @ fresh.t()
        torch.cuda.synchronize()
        ipcrc.wake()
        graph.replay()
        torch.cuda.synchronize()
        """,
        TORCH_IPCRC_CUBLAS=managed,
    )


def test_statistics_snapshots_and_the_error_show_what_is_asleep(run):
    run(
        """
        with ipcrc.region("weights"):
            weights = filled(1, "cuda", 64 * MIB)
        awake = filled(2, "cuda")
        torch.cuda.memory._record_memory_history(context=None)
        ipcrc.sleep("weights")
        snapshot = torch.cuda.memory._snapshot()
        assert torch.cuda.memory_reserved() == sum(one["total_size"] for one in snapshot["segments"]) == 4 * MIB
        (asleep,) = snapshot["sleeping_segments"]
        assert (asleep["region"], asleep["address"], asleep["allocated_size"]) == ("weights", weights.data_ptr(), 64 * MIB)
        assert snapshot["device_traces"][0][-1]["action"] == "segment_unmap"
        with pytest.raises(torch.OutOfMemoryError, match="4.00 MiB is allocated .* Region 'weights' is asleep, and needs 64 MiB"):
            torch.empty(2**41, dtype=torch.uint8, device="cuda")
        """
    )


def test_a_wake_without_room_raises_or_waits_and_loses_nothing(run):
    run(
        """
        with ipcrc.region("weights"):
            weights = filled(1, "cuda", 64 * MIB)
        ipcrc.sleep("weights")
        torch.cuda.set_per_process_memory_fraction(100 * MIB / torch.cuda.mem_get_info()[1])
        others = [filled(2, "cuda", 64 * MIB)]
        for timeout in 0, 0.05:
            with pytest.raises(torch.OutOfMemoryError, match="Nothing was lost"):
                ipcrc.wake(timeout=timeout)
        threading.Timer(0.1, others.clear).start()
        ipcrc.wake(timeout=60)
        assert holds(weights, 1)
        """
    )


def test_a_backup_takes_a_copy_from_the_gpu(run):
    run(
        """
        with ipcrc.region("weights"):
            weights = [filled(1, "cuda", 100 * MIB) for _ in range(3)]
        ipcrc.sleep("weights")
        update = filled(2, "cuda", 100 * MIB)
        threading.Timer(0.2, hold(stream := torch.cuda.Stream())).start()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            ipcrc.backup_of(weights[1]).copy_(update, non_blocking=True)
        ipcrc.wake()
        assert [holds(weight, value) for weight, value in zip(weights, (1, 2, 1))] == [True] * 3
        """
    )


def test_a_mem_pool_sleeps_too(run):
    run(
        """
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            tensor = filled(1, "cuda")
        assert ipcrc.sleep() == 20 * MIB and ipcrc.stats()["backup_bytes"] == tensor.nbytes
        ipcrc.wake()
        assert holds(tensor, 1)
        """
    )


def test_each_device_sleeps_by_itself_or_with_the_others(run, spawn):
    if spawn().get("torch.cuda.device_count()") < 2:
        pytest.skip("needs two GPUs")
    run(
        """
        with ipcrc.region("weights"):
            first, second = filled(1, "cuda:0"), filled(2, "cuda:1")
        first.to("cuda:1")
        ipcrc.sleep("weights", device=1)
        assert [(one.device.index, one.asleep) for one in ipcrc.regions() if one.tag == "weights"] == [(0, False), (1, True)]
        assert ipcrc.sleep("weights") == 4 * MIB
        torch.cuda.set_per_process_memory_fraction(0.0, 1)
        with pytest.raises(torch.OutOfMemoryError, match="GPU 1 .* nothing on this device has woken"):
            ipcrc.wake()
        assert [one.asleep for one in ipcrc.regions() if one.tag == "weights"] == [False, True]
        torch.cuda.set_per_process_memory_fraction(1.0, 1)
        ipcrc.wake()
        assert holds(first.to("cuda:1"), 1) and holds(second.to("cuda:0"), 2)
        """
    )


def test_it_warns_if_another_allocator_is_in_charge():
    done = run_python(
        """
        import torch, torch_ipcrc as ipcrc
        stock, ours = torch.empty(1, device="cuda"), ipcrc.empty(1, device="cuda")
        assert ipcrc.sleep() == 2**21
        """,
        TORCH_IPCRC_AUTO_INSTALL=0,
    )
    assert "only tensors from torch_ipcrc.empty() sleep" in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["eager", "graphed", "reduce-overhead"])
def test_a_trainer_that_sleeps_in_the_middle_of_each_step_goes_on_bit_for_bit(how):
    run_python(
        f"""
        import torch, torch_ipcrc as ipcrc
        from torch import nn

        def train(nap):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).cuda()
            optimizer, step = torch.optim.AdamW(model.parameters()), model
            if {how!r} == "graphed":
                step = torch.cuda.make_graphed_callables(model, (torch.ones(256, 512, device="cuda"),))
            if {how!r} == "reduce-overhead":
                step = torch.compile(model, mode="reduce-overhead")
            for _ in range(6):
                loss = step(torch.randn(256, 512, device="cuda")).square().mean()
                nap()
                loss.backward()
                nap()
                optimizer.step(), optimizer.zero_grad()
            return [parameter.detach().cpu() for parameter in model.parameters()]

        def nap():
            ipcrc.sleep()
            assert torch.cuda.memory_reserved() == 0, torch.cuda.memory_summary()
            torch.full((2**26,), -1.0, device="cuda")
            ipcrc.wake()

        with ipcrc.region("training"):
            slept = train(nap)
        assert {{one.tag for one in ipcrc.regions() if one.backup_bytes}} >= {{"training"}}
        assert all(map(torch.equal, slept, train(lambda: None)))
        """
    )
