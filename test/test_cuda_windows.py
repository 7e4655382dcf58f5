"""Windows under graph capture, and with NCCL, between two ranks on one GPU."""

import pytest
from ranks import Ranks

pytestmark = pytest.mark.gpu


@pytest.fixture
def ranks(spawn, tmp_path):
    ranks = Ranks(spawn, tmp_path, "cuda", 2)
    ranks.run("x = numbers(0, MIB); dist.all_reduce(x); x + 1, x * 2, x.clone(); finish(device)")
    return ranks


EXCHANGE = """
    def exchange(win, buffer, x):
        win.signal(before), win.wait_signal(after)
        win.put(x, after), win.signal(after), win.wait_signal(before)
        return buffer * 2
    """


@pytest.mark.parametrize("deregister", [False, True])
def test_a_captured_window_keeps_no_buffer_and_replays_right(ranks, deregister):
    ranks.run(EXCHANGE)
    ranks.run(
        f"""
        graph, win = torch.cuda.CUDAGraph(), ipcrc.Window()
        with torch.cuda.graph(graph):
            buffer = torch.empty_like(x)
            with pytest.warns(UserWarning, match="keep the buffer alive yourself"):
                win.tensor_register(buffer)
            assert win.get_tensor() is None
            assert win.nccl_registered, win.nccl_reason
            result, address = exchange(win, buffer, x), buffer.data_ptr()
            if {deregister}:
                win.tensor_deregister()
            del buffer
            reused = torch.empty_like(x).fill_(-5)
        assert reused.data_ptr() == address
        torch.cuda.empty_cache()
        eager = [torch.full_like(x, -1) for _ in range(8)]
        for step in range(100):
            x.fill_(10 * step + rank)
            graph.replay()
            assert holds(result, 2 * (10 * step + before))
        assert all(holds(tensor, -1) for tensor in eager) and holds(reused, -5)
        del graph, win, result, reused
        """
    )
    ranks.run("eventually(lambda: ipcrc.holders() == [])")


def test_an_owning_window_keeps_its_address_under_capture(ranks):
    ranks.run(
        """
        graph, win = torch.cuda.CUDAGraph(), ipcrc.Window()
        with torch.cuda.graph(graph), warnings.catch_warnings():
            warnings.simplefilter("error")
            win.tensor_register(x + 1, owning=True)
            assert (x + 1).data_ptr() != win.get_tensor().data_ptr()
        """
    )


def test_buffers_that_are_dropped_in_turn_share_their_memory(ranks):
    ranks.run(EXCHANGE)
    ranks.run(
        """
        def peak(owning):
            graph, windows = torch.cuda.CUDAGraph(), [ipcrc.Window() for _ in range(16)]
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            start, total = torch.cuda.memory_reserved(), torch.zeros(1, device="cuda")
            with torch.cuda.graph(graph):
                for win in windows:
                    win.tensor_register(buffer := torch.empty(64 * MIB, device="cuda"), owning)
                    total += exchange(win, buffer[:1], x[:1])
                    del buffer
            x.fill_(1)
            graph.replay()
            assert total.item() == 32
            return torch.cuda.max_memory_reserved() - start
        assert 8 * peak(False) <= peak(True)
        """
    )


def test_the_calls_do_not_block_the_host(ranks):
    ranks.run(
        "win = ipcrc.Window(); win.tensor_register(buffer := numbers(0)); ones = numbers(1); busy(0); buffer.clone(); finish(device)"
    )
    ranks[0].run(
        "win.wait_signal(1); seen = buffer.clone(); assert not torch.cuda.current_stream().query()"
    )
    ranks[1].run(
        "busy(1); win.put(ones, 0); win.signal(0); assert not torch.cuda.current_stream().query()"
    )
    assert ranks[0].get("holds(seen, 1)")


def test_nccl_takes_the_buffer_or_the_window_says_why_not(ranks):
    ranks.run(
        """
        odd = torch.empty(100, device="cuda"), torch.empty(MIB + 128, device="cuda")
        for buffer in numbers(rank, 100), numbers(rank, 80 * MIB), torch.empty(100, device="cuda").fill_(rank):
            with ipcrc.Window() as win:
                win.tensor_register(buffer)
                assert win.nccl_registered, win.nccl_reason
                dist.all_reduce(buffer)
                assert holds(buffer, 1)
            assert not win.nccl_registered
        with ipcrc.Window() as win:
            win.tensor_register(numbers(0, 8 + rank))
            assert "differ in size" in win.nccl_reason
        with ipcrc.Window() as win:
            win.tensor_register(torch.empty(1024 * MIB, device="cuda"))
            assert win.nccl_registered or "spans several extents" in win.nccl_reason
        """
    )


def test_nccl_is_started_for_a_window_and_may_have_windows_switched_off(spawn, tmp_path):
    Ranks(spawn, tmp_path, "cuda", 2).run(
        """
        os.environ["NCCL_WIN_ENABLE"] = "0"
        win = ipcrc.Window()
        win.tensor_register(numbers(0))
        assert "NCCL_WIN_ENABLE" in win.nccl_reason, win.nccl_reason
        dist.destroy_process_group()
        win.signal(after), win.wait_signal(before), finish(device)
        win.tensor_deregister()
        """
    )


def test_a_window_leaves_its_group_lazily_initialised(spawn, tmp_path):
    ranks = Ranks(spawn, tmp_path, "cuda", 2)
    ranks.run(
        f"""
        os.dup2(os.open(f"{tmp_path}/{{rank}}.log", os.O_WRONLY | os.O_CREAT), 2)
        win = ipcrc.Window()
        win.tensor_register(numbers(0, 1024))
        assert win.nccl_registered, win.nccl_reason
        (dist.recv if rank else dist.send)(sent := numbers(rank), after)
        assert holds(sent, 0)
        """
    )
    assert not any("eager init" in log.read_text() for log in tmp_path.glob("*.log"))


def test_a_buffer_is_registered_again_while_one_ranks_stream_lags(ranks):
    ranks.run(
        """
        buffer = numbers(0, MIB)
        for step in range(3):
            with ipcrc.Window() as win:
                win.tensor_register(buffer)
                assert win.nccl_symmetric, win.nccl_reason
                busy(0.2 * rank)
            dist.all_reduce(buffer.fill_(step))
        assert holds(buffer, 4)
        del buffer
        for step in range(3):
            with ipcrc.Window() as win:
                win.tensor_register(numbers(step, MIB))
                outcomes = [None, None]
                dist.all_gather_object(outcomes, (win.nccl_reason, win.nccl_symmetric))
                assert outcomes[0] == outcomes[1]
                busy(0.2 * rank)
        """
    )


def test_a_captured_collective_is_right_whatever_extents_lie_under_it(ranks):
    ranks.run(
        """
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
        padding = torch.empty(3 * MIB * rank, device="cuda")
        graph, y = torch.cuda.CUDAGraph(), torch.ones(4 * MIB, device="cuda")
        with torch.cuda.graph(graph):
            dist.all_reduce(y)
        graph.replay(), graph.replay()
        assert holds(y, 4)
        del graph
        """
    )
