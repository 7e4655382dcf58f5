"""Windows between three gloo ranks on the host, and two NCCL ranks on a GPU."""

import sys
import threading

import pytest
from peers import ROOT, run_command, torchrun
from ranks import Ranks

import torch_ipcrc as ipcrc

pytestmark = pytest.mark.no_standin("NCCL")


@pytest.fixture
def ranks(device, spawn, tmp_path):
    return Ranks(spawn, tmp_path, device, size=2 if device == "cuda" else 3)


@pytest.fixture
def window(ranks):
    ranks.run("win = ipcrc.Window(); win.tensor_register(buffer := numbers(0)); finish(device)")
    return ranks


def test_puts_arrive_with_their_signals_and_all_comes_back(ranks):
    ranks.run(
        """
        with ipcrc.Window() as win:
            win.tensor_register(numbers(0, 8 + rank).view(1, -1))
            for step in range(50):
                win.put(numbers(100 * step + rank, 3), after, offset=4)
                win.signal(after)
                win.wait_signal(before)
                assert win.get_tensor()[0, :8].tolist() == [0] * 4 + [100 * step + before] * 3 + [0]
                win.signal(before)
                win.wait_signal(after)
            remote = win.map_remote_tensor(after)
            assert remote.shape == (1, 8 + after) and remote[0, 4] == 4900 + rank
            assert win.map_remote_tensor(rank).data_ptr() == win.get_tensor().data_ptr()
        assert win.get_tensor() is None and remote[0, 4] == 4900 + rank
        del remote
        """
    )
    ranks.run("eventually(lambda: ipcrc.holders() == [])")


def test_signals_count(window):
    window[0].run("for _ in range(3): win.signal(1)")
    window[1].run("for _ in range(3): win.wait_signal(0)\nfinish(device)")
    fourth = threading.Thread(target=window[1].run, args=("win.wait_signal(0); finish(device)",))
    fourth.start()
    fourth.join(0.3)
    assert fourth.is_alive()
    window[0].run("win.signal(1)")
    fourth.join()


def test_a_window_that_is_not_owning_lets_its_block_be_reused(ranks):
    ranks.run(
        """
        win = ipcrc.Window()
        win.tensor_register(buffer := numbers(rank, MIB), owning=False)
        assert win.get_tensor() is None and ipcrc.ref_count(buffer) == 1
        remote, address = win.map_remote_tensor(after), buffer.data_ptr()
        del buffer
        assert (again := numbers(10 + rank, MIB)).data_ptr() == address
        finish(device)
        """
    )
    ranks.run("assert holds(remote, 10 + after)")
    ranks.run("del again; ipcrc.empty_cache()")
    # The memory is the peers' alone now, and still there for them.
    ranks.run(
        """
        win.put(numbers(5), after)
        assert remote[0] == 5
        ipcrc.empty_cache()
        with raises(ipcrc.StaleMessageError, "has freed the buffer"):
            win.put(torch.ones(0, device=device), rank)
        """
    )


def test_a_bad_registration_on_one_rank_raises_on_all(ranks):
    ranks.run(
        """
        win = ipcrc.Window()
        wrong_device = torch.ones(8, device="cpu" if device == "cuda" else "meta")
        for bad, kind, text in [
            (numbers(0)[::2], ValueError, "not contiguous"),
            (wrong_device, ValueError, "wrong device"),
            (numbers(0).int(), ValueError, "disagree on the dtype: rank 0 has torch.float32, and rank 1"),
            ([1.0], TypeError, "must be a dense tensor"),
        ]:
            with raises(kind, text):
                win.tensor_register(bad if rank == 1 else numbers(0))
        win.tensor_register(numbers(0))
        with raises(ipcrc.IpcError, "registered already"):
            (win if rank == 1 else ipcrc.Window()).tensor_register(numbers(0))
        win.signal(after), win.wait_signal(before), win.tensor_deregister()
        del bad
        """
    )
    ranks.run("import gc; eventually(lambda: gc.collect() + 1 and ipcrc.holders() == [])")


def test_bad_calls_are_explained(window):
    window.run(
        """
        for call, kind, text in [
            (lambda: win.put(numbers(1), after, offset=1), ValueError, "past the end"),
            (lambda: win.put(numbers(1, 2), after, offset=-1), ValueError, "past the end"),
            (lambda: win.put(numbers(1)[::2], after), ValueError, "not contiguous"),
            (lambda: win.put(numbers(1).int(), after), TypeError, "Convert or view it"),
            (lambda: win.put(torch.ones(1, device="meta"), after), ValueError, "Move it there"),
            (lambda: win.signal(size), ValueError, "has no rank"),
            (lambda: win.wait_signal(-1), ValueError, "has no rank"),
            (lambda: win.map_remote_tensor(size), ValueError, "has no rank"),
        ]:
            with raises(kind, text):
                call()
        assert holds(buffer, 0)
        win.tensor_deregister()
        for call in lambda: win.put(buffer, 0), lambda: win.signal(0), lambda: win.wait_signal(0), win.tensor_deregister:
            with raises(ipcrc.IpcError, "deregistered"):
                call()
        win.tensor_register(buffer)
        """
    )


def test_a_rank_that_dies_releases_those_who_wait_for_it(window, device):
    window[1].run("win.put(numbers(7), 0); win.signal(0); finish(device)")
    threading.Timer(0.3, window[1].kill).start()
    window[0].run(
        """
        win.wait_signal(1)
        assert holds(buffer, 7)
        with raises(ipcrc.PeerGoneError, "rank 1"):
            win.wait_signal(1)
            finish(device)
            win.signal(0)
        with raises(ipcrc.PeerGoneError, "has ended"):
            win.put(buffer, 1)
        win.signal(0), win.wait_signal(0), finish(device)
        win.tensor_deregister()
        """
    )
    if device == "cpu":
        # Each rank learns of it by itself, and this one has not waited.
        window[2].run(
            "with raises(ipcrc.PeerGoneError, 'rank 1'): eventually(lambda: win.signal(1))"
        )


def test_the_last_signal_of_a_rank_that_has_ended_still_counts(window):
    window[1].run("win.put(numbers(7), 0); win.signal(0); finish(device)")
    window[1].kill()
    window[0].run("time.sleep(0.1); win.wait_signal(1); assert holds(buffer, 7)")


def test_a_rank_that_dies_before_it_registers_leaves_nobody_waiting(spawn, tmp_path):
    ranks = Ranks(spawn, tmp_path, "cpu", 2)
    ranks.run("win = ipcrc.Window()")
    ranks[1].kill()
    ranks[0].run(
        "with raises(ipcrc.PeerGoneError, 'rank 1 ended'): win.tensor_register(numbers(0))"
    )


def test_ctrl_c_interrupts_a_registration_and_a_wait(spawn, tmp_path):
    ranks = Ranks(spawn, tmp_path, "cpu", 2)
    ranks.run("win = ipcrc.Window(); win.tensor_register(numbers(0))")
    ranks[0].run(
        """
        import threading
        for wait in lambda: win.wait_signal(1), lambda: ipcrc.Window().tensor_register(numbers(0)):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
        """
    )
    ranks[1].run("win.signal(0)")
    ranks[0].run("win.wait_signal(1)")
    ranks[1].run("with pytest.raises(RuntimeError): ipcrc.Window().tensor_register(numbers(0))")
    ranks.run(
        """
        with ipcrc.Window() as again:
            again.tensor_register(numbers(0))
            again.signal(after), again.wait_signal(before)
        """
    )


def test_ctrl_c_interrupts_a_registration_whose_store_is_stopped(spawn, tmp_path):
    ranks = Ranks(spawn, tmp_path, "cpu", 1)
    server = spawn()
    server.run("store = torch.distributed.TCPStore('127.0.0.1', 0, is_master=True)")
    ranks[0].run(
        """
        group = dist.ProcessGroup(dist.TCPStore("127.0.0.1", port), 0, 1)
        win = ipcrc.Window(group)
        """,
        port=server.get("store.port"),
    )
    server.stop()
    ranks[0].run(
        """
        import threading
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            win.tensor_register(numbers(0))
        """
    )


def test_a_wait_for_a_silent_rank_ends(device, spawn, tmp_path):
    ranks = Ranks(
        spawn, tmp_path, device, 2, before="ipcrc._native.configure([], None, 0.3, False, b'')"
    )
    ranks.run("win = ipcrc.Window(); win.tensor_register(numbers(0))")
    ranks[0].run(
        """
        with raises(ipcrc.PeerTimeoutError, "TORCH_IPCRC_STREAM_TIMEOUT"):
            win.wait_signal(1)
            finish(device)
            win.signal(1)
        """
    )


def test_a_rank_on_another_host_can_be_used_only_in_collectives(spawn, tmp_path):
    ranks = Ranks(spawn, tmp_path, "cpu", 2)
    # Its socket is made in a network of its own, and gloo's connections are there already.
    ranks.run("dist.barrier()")
    if ranks[1].get("__import__('ctypes').CDLL(None).unshare(0x40000000)") != 0:
        pytest.skip("needs the right to make a network namespace")
    ranks.run(
        """
        win = ipcrc.Window()
        win.tensor_register(buffer := numbers(rank + 1))
        for call in lambda: win.put(buffer, after), lambda: win.wait_signal(after), lambda: win.map_remote_tensor(after):
            with raises(ipcrc.IpcError, "on another host"):
                call()
        dist.all_reduce(buffer)
        assert holds(win.get_tensor(), 3)
        """
    )


def test_windows_come_and_go_for_ever_and_work_in_subgroups(spawn, tmp_path):
    ranks = Ranks(spawn, tmp_path, "cpu", 3)
    ranks.run(
        """
        pair = dist.new_group([1, 2])
        if rank == 0:
            with raises(TypeError, "that this rank is in"):
                ipcrc.Window(pair)
        for step in range(30 * (rank > 0)):
            with ipcrc.Window(pair) as win:
                win.tensor_register(torch.zeros(4 * (rank - 1)))
                if rank == 1:
                    win.put(numbers(step, 4), 1), win.signal(1)
                else:
                    win.wait_signal(0)
                    assert holds(win.get_tensor(), step) and win.map_remote_tensor(0).numel() == 0
        """
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_moves_nothing_across_the_ops(device, spawn, tmp_path, backend):
    ranks = Ranks(spawn, tmp_path, device, 1)
    ranks[0].run(
        """
        win = ipcrc.Window()
        win.tensor_register(buffer := numbers(1))

        @torch.compile(backend=compiler, fullgraph=True)
        def step(x):
            old = buffer * 2
            win.put(x + 1, 0)
            win.signal(0)
            win.wait_signal(0)
            new = buffer * 2
            win.put(new[::2] + old[::2], 0, offset=4)
            return old + 1, new + 1

        with torch.compiler.config.patch(force_disable_caches=True):
            old, new = step(numbers(4))
        assert holds(old, 3) and holds(new, 11) and buffer.tolist() == [5] * 4 + [12] * 4
        """,
        compiler=backend,
    )


def test_the_ops_pass_opcheck(spawn, tmp_path):
    Ranks(spawn, tmp_path, "cpu", 1).run(
        """
        win, ops = ipcrc.Window(), torch.ops.ipcrc
        win.tensor_register(buffer := numbers(0))
        torch.library.opcheck(ops.window_put, (win.handle, numbers(3, 2), 0, 1))
        for _ in range(2):
            torch.library.opcheck(ops.window_signal, (win.handle, 0))
        torch.library.opcheck(ops.window_wait_signal, (win.handle, 0))
        assert buffer[:4].tolist() == [0, 3, 3, 0]
        """
    )


def test_a_window_needs_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ipcrc.Window()


def test_the_benchmark_runs_under_torchrun():
    command = [sys.executable, *torchrun(2)]
    command += ["-m", "tools.benchmarks.windows", "--device=cpu", "--mib=1", "--trips=20"]
    assert "round trip" in run_command(command, cwd=ROOT).stdout


def test_the_end_of_a_window_tells_nccls_registry_whether_its_buffer_lives_on(spawn, tmp_path):
    Ranks(spawn, tmp_path, "cpu", 1).run(
        """
        from types import SimpleNamespace
        from torch_ipcrc._window._registry import Registration, Registry

        ended, idle = [], False
        registry = Registry(SimpleNamespace(fence=lambda: lambda: idle, deregister=ended.append))

        def offer(self, handle, tensor, *_):
            span = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
            added = Registration(handle, True, True, handle, span, 0, None)
            added.storage = __import__("weakref").ref(tensor.untyped_storage())
            registry._live.append(added)
            return registry, added

        ipcrc.Window._offer_to_nccl = offer
        handles, kept = [], numbers(0)
        for make in lambda: kept, lambda: numbers(0):
            with ipcrc.Window() as win:
                win.tensor_register(make())
                assert win.nccl_symmetric
                handles.append(win.handle)
        assert ended == []
        idle = True
        registry.sweep()
        assert ended == handles[1:]
        """
    )
