"""CUDA graphs on our heap. Each test has a process of its own, with an empty heap."""

import pytest
from torch_faults import needs_failed_captures_released

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_replay_never_writes_into_an_eager_tensor(spawn, mode):
    spawn().run(
        """
        x, graph, stream = filled(1, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode=mode):
            y = (x + 1) * 3
            torch.cuda.empty_cache()
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            junk = overwrite_free_memory("cuda")
        graph.replay()
        assert holds(y, 6) and all(holds(tensor, -1) for tensor in junk)
        del x, y, graph, junk
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        """,
        mode=mode,
    )


@pytest.mark.gpu
def test_graphs_that_share_a_pool_share_its_memory_until_the_last_goes(spawn):
    spawn().run(
        """
        x, first, second = filled(1, "cuda", 64 * MIB), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(first):
            a = (x + 1).max()
        reserved = torch.cuda.memory_reserved()
        with torch.cuda.graph(second, pool=first.pool()):
            b = (x + 2).max()
        assert torch.cuda.memory_reserved() == reserved
        first.replay()
        del first
        torch.cuda.empty_cache()
        second.replay()
        assert (a.item(), b.item()) == (2, 3)
        del second
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= reserved - 64 * MIB
        """
    )


def test_a_block_recorded_on_a_captured_side_stream_is_not_reused_in_that_capture(spawn):
    spawn().run(
        """
        x, side, graph = filled(1, "cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            main, passed = torch.cuda.current_stream(), x + 1
            side.wait_stream(main)
            with torch.cuda.stream(side):
                busy(0.05)
                copy = passed.clone()
            passed.record_stream(side)
            del passed
            junk = x - 2
            main.wait_stream(side)
        graph.replay()
        assert holds(copy, 2) and holds(junk, -1)
        stats = torch.cuda.memory_stats()
        assert stats["active_bytes.all.current"] == stats["allocated_bytes.all.current"]
        """
    )


def test_another_thread_allocates_and_frees_during_a_capture(spawn):
    spawn().run(
        """
        import concurrent.futures
        def work():
            with torch.cuda.stream(mine):
                for size in range(1, 20):
                    torch.empty(size * MIB, device="cuda").record_stream(other)
        x, graph = filled(1, "cuda"), torch.cuda.CUDAGraph()
        mine, other = torch.cuda.Stream(), torch.cuda.Stream()
        with concurrent.futures.ThreadPoolExecutor() as threads, torch.cuda.graph(graph):
            y = x + 1
            threads.submit(work).result()
        graph.replay()
        assert holds(y, 2)
        """
    )


@pytest.mark.gpu
def test_graphed_callables_train_as_eager_code_does(spawn):
    spawn().run(
        """
        import copy
        eager = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4)).cuda()
        graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (torch.randn(8, 64, device="cuda"),))
        for step in range(4):
            x = torch.randn(8, 64, device="cuda")
            for model in eager, graphed:
                model.zero_grad()
                model(x).square().sum().backward()
            torch.testing.assert_close(graphed[0].weight.grad, eager[0].weight.grad)
        """
    )


@needs_failed_captures_released
def test_memory_comes_back_after_a_capture_that_failed(spawn):
    spawn().run(
        """
        import pytest
        x, failed, stream = filled(1, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream), pytest.raises(RuntimeError):
            with torch.cuda.graph(failed, stream=stream):
                filled(2, "cuda", 256 * MIB).sum().item()
        del failed
        __import__("gc").collect()
        filled(3, "cuda", 256 * MIB)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < 16 * MIB
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x + 1
        graph.replay()
        assert holds(y, 2)
        """
    )


def test_running_out_says_what_graphs_hold(spawn):
    spawn().run(
        """
        import pytest
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            filled(1, "cuda", 256 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match="256 MiB is held by CUDA graphs"):
            torch.empty(2**42, device="cuda")
        """
    )


def test_a_tensor_of_the_users_own_graph_is_shared_live(spawn):
    owner, holder = spawn(), spawn()
    owner.run(
        """
        x, graph = filled(1, "cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x + 1
        """
    )
    holder.run("t = ipcrc.receive(k)", k=owner.get("ipcrc.share(y)"))
    owner.run("x.fill_(5); graph.replay(); torch.cuda.synchronize()")
    assert holder.get("holds(t, 6)")
