"""The pinned allocator. Each test on a GPU has a process of its own, with nothing pinned."""

import textwrap

import pytest
import torch
from peers import run_python
from torch_faults import needs_failed_captures_released

import torch_ipcrc as ipcrc

PREAMBLE = """
import gc, pytest
from peers import *
from torch_ipcrc import pinned

def pin(value, nbytes=4 * MIB):
    return torch.empty(nbytes // 4, dtype=torch.int32, pin_memory=True).fill_(value)

def count(name):
    return pinned.stats()[f"{name}_bytes"]

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

target = filled(0, "cuda")
holds(target, 0), busy(0), finish("cuda")
"""


def test_the_calls_work_before_anything_is_pinned():
    run_python(
        """
        import torch
        from torch_ipcrc import pinned
        assert pinned.is_installed() == (torch.version.cuda is not None)
        pinned.set_idle_limit(0)
        pinned.empty_cache()
        assert pinned.stats() == dict.fromkeys(pinned._COUNTS, 0)
        assert not torch.cuda.is_initialized()
        """
    )


def test_a_bad_idle_limit_is_an_error():
    with pytest.raises(ValueError, match="Give a number of bytes, 0 or more"):
        ipcrc.pinned.set_idle_limit(-1)
    with pytest.raises(TypeError):
        ipcrc.pinned.set_idle_limit(0.5)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
@pytest.mark.parametrize("setting", ["PINNED", "AUTO_INSTALL"])
def test_switched_off_pinned_memory_is_pytorchs(setting):
    run_python(
        """
        import torch
        from torch_ipcrc import pinned
        if torch.cuda.is_available():
            assert torch.empty(8, pin_memory=True).is_pinned()
        assert not pinned.is_installed() and pinned.stats()["reserved_bytes"] == 0
        """,
        **{f"TORCH_IPCRC_{setting}": 0},
    )


@pytest.mark.cuda
def test_every_way_of_pinning_is_ours_and_is_counted(run):
    run(
        """
        loader = torch.utils.data.DataLoader(torch.ones(4, MIB // 16), batch_size=4, pin_memory=True)
        tensors = [pin(1, MIB), torch.ones(MIB // 4).pin_memory(), *loader]
        tensors.append(target[: MIB // 4].to("cpu", non_blocking=True))
        assert all(tensor.is_pinned() for tensor in tensors) and count("allocated") == 4 * MIB
        assert torch.empty(0, pin_memory=True).numel() == 0
        assert holds(ipcrc.receive(ipcrc.share(pin(3))), 3)
        stats = torch.cuda.host_memory_stats()
        assert stats["active_requests.current"] == 4 and stats["active_bytes.current"] == 4 * MIB
        assert stats["allocated_bytes.current"] == count("reserved")
        assert stats["num_host_alloc"] == stats["host_alloc_time.count"] > 0
        del tensors
        finish("cuda")
        torch._C._host_emptyCache()
        torch.cuda.reset_peak_host_memory_stats()
        torch.cuda.reset_accumulated_host_memory_stats()
        assert not any(torch.cuda.host_memory_stats().values()) and count("reserved") == 0
        """
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    "view", ["block", "block[1:]", "torch.from_dlpack(torch.to_dlpack(block[1:]))"]
)
def test_a_slow_copy_holds_up_its_own_block_and_no_other(run, view):
    run(
        """
        start, slow, block = count("reserved"), torch.cuda.Stream(), pin(7)
        source = eval(view)
        other, let_go = torch.empty_like(target), hold(slow)
        with torch.cuda.stream(slow):
            target[: len(source)].copy_(source, non_blocking=True)
        del block, source
        for _ in range(20):
            other.copy_(pin(-1), non_blocking=True)
            torch.cuda.current_stream().synchronize()
        eventually(lambda: count("pending") == 4 * MIB)
        assert count("reserved") == start + 8 * MIB and not slow.query()
        let_go()
        eventually(lambda: count("pending") == 0)
        assert slow.query() and holds(target[:-1], 7)
        """,
        view=view,
    )


@pytest.mark.cuda
def test_a_graph_keeps_what_it_pinned_or_copied_from(run):
    run(
        """
        earlier, graph, second = pin(5), torch.cuda.CUDAGraph(), torch.empty_like(target)
        with torch.cuda.graph(graph):
            target.copy_(pin(7), non_blocking=True)
            second.copy_(earlier, non_blocking=True)
            pinned.empty_cache()
        del earlier
        pinned.empty_cache()
        junk = [pin(-1) for _ in range(4)]
        graph.replay()
        assert holds(target, 7) and holds(second, 5) and count("pending") == 8 * MIB
        del junk

        target.zero_(), busy(0.3), graph.replay()
        del graph
        junk = [pin(-1) for _ in range(8)]
        assert holds(target, 7) and count("pending") == 0
        del junk
        pinned.empty_cache()
        assert count("reserved") == 0
        """
    )


@pytest.mark.cuda
@needs_failed_captures_released
def test_pinning_goes_on_after_a_capture_that_failed(run):
    run(
        """
        failed, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream), pytest.raises(RuntimeError):
            with torch.cuda.graph(failed, stream=stream):
                target.copy_(pin(7), non_blocking=True).sum().item()
        del failed
        gc.collect()
        assert holds(pin(3).cuda(non_blocking=True), 3)
        pinned.empty_cache()
        assert count("reserved") == 0
        """
    )


@pytest.mark.cuda
def test_it_pins_what_was_asked_and_gives_back_what_is_idle_above_the_limit(run):
    run(
        """
        pin(0, 512)
        before = resident()
        tensors = [pin(1, 33 * MIB) for _ in range(8)]
        assert 264 * MIB <= count("reserved") <= 266 * MIB and resident() - before < 280 * MIB
        pinned.set_idle_limit(70 * MIB)
        del tensors
        eventually(lambda: count("reserved") == 68 * MIB)
        assert resident() - before < 80 * MIB
        """
    )


@pytest.mark.cuda
def test_giving_back_behind_a_long_kernel_holds_up_no_launch(run):
    run(
        """
        slow, block = torch.cuda.Stream(), pin(1)
        pinned.set_idle_limit(0)
        with torch.cuda.stream(slow):
            busy(3)
        del block
        time.sleep(0.6)
        target.fill_(1)
        assert not slow.query()
        eventually(lambda: count("reserved") == 0)
        """
    )


@pytest.mark.cuda
def test_a_request_that_cannot_be_met_raises_and_the_process_goes_on(run):
    run(
        """
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for nbytes in machine, 2**42, 2**62:
            with pytest.raises(torch.OutOfMemoryError, match="Host out of memory. Tried to pin"):
                torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
        assert holds(pin(3).cuda(non_blocking=True), 3)
        """
    )


@pytest.mark.cuda
def test_forks_and_the_exit_are_clean_with_copies_in_flight():
    done = run_python(
        PREAMBLE
        + textwrap.dedent(
            """
            data = pin(7)
            busy(0.5), target.copy_(pin(1), non_blocking=True)
            if (child := os.fork()) == 0:
                same = holds(data, 7)
                del data
                pinned.empty_cache()
                os._exit(not same or count("reserved"))
            data.fill_(7)
            assert os.waitpid(child, 0)[1] == 0 and holds(data.fill_(8).cuda(), 8)
            loader = torch.utils.data.DataLoader(
                data.view(16, -1), num_workers=2, pin_memory=True, multiprocessing_context="fork"
            )
            assert [holds(batch.cuda(non_blocking=True), 8) for batch in loader] == [True] * 16
            eventually(lambda: count("pending") == 0)
            pinned.set_idle_limit(0)
            busy(0.6), target.copy_(pin(1), non_blocking=True), time.sleep(0.3)
            """
        )
    )
    assert "torch_ipcrc:" not in done.stderr and "rror" not in done.stderr


@pytest.mark.cuda
def test_what_pytorch_pinned_before_the_install_still_waits_for_its_copy():
    run_python(
        """
        from peers import *
        early = torch.full((MIB,), 7, dtype=torch.int32).pin_memory()
        ipcrc._native.install_companions()
        target = torch.empty_like(early, device="cuda")
        with held():
            target.copy_(early, non_blocking=True)
            del early
            torch._C._host_emptyCache()
            assert torch.cuda.host_memory_stats()["allocations.current"] == 1
        assert ipcrc.pinned.is_installed() and holds(target, 7)
        """,
        TORCH_IPCRC_AUTO_INSTALL=0,
    )


@pytest.mark.cuda
def test_it_works_where_huge_pages_are_off(run):
    run(
        """
        import ctypes
        PR_SET_THP_DISABLE = 41
        assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        assert holds(pin(3, 16 * MIB).cuda(non_blocking=True), 3)
        """
    )
