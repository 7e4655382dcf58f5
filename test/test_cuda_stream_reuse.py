"""Memory that passes between streams. Each test has a process of its own, with an empty heap."""

import pytest
from peers import run_python

pytestmark = pytest.mark.cuda

# A block of 64 MiB on the stream `first`, and two more streams. Every kernel has been loaded.
SETUP = """
import libcuda
first, second, reader = (torch.cuda.Stream() for _ in range(3))
with torch.cuda.stream(first):
    block, copy = filled(7, "cuda", 64 * MIB), filled(0, "cuda", 64 * MIB)
    copy.copy_(copy.clone())
address = block.data_ptr()
torch.cuda.empty_cache()

def on(stream):
    with torch.cuda.stream(stream):
        return filled(-1, "cuda", 64 * MIB)
"""


@pytest.fixture
def peer(spawn):
    peer = spawn()
    peer.run(SETUP)
    return peer


@pytest.mark.parametrize("wait", ["torch.cuda.synchronize()", "stream.synchronize()"])
def test_new_streams_take_over_the_memory_of_old_ones(spawn, wait):
    spawn().run(
        f"""
        for _ in range(8):
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                filled(7, "cuda", 128 * MIB)
            {wait}
        assert torch.cuda.max_memory_reserved() == 128 * MIB
        """
    )


@pytest.mark.parametrize(
    "reader",
    [
        "reader",
        "torch.cuda.Stream(priority=-1)",
        "torch.cuda.default_stream()",
        "torch.cuda.ExternalStream(libcuda.output_of('cuStreamCreate', 1))",
    ],
)
def test_a_freed_block_stays_while_any_stream_reads_it(peer, reader):
    peer.run(
        f"""
        reader = {reader}
        with held(reader):
            with torch.cuda.stream(reader):
                copy.copy_(block)
            del block
            junk = on(second)
            second.synchronize()
        torch.cuda.synchronize()
        assert on(second).data_ptr() == address
        assert holds(copy, 7) and holds(junk, -1)
        """
    )


@pytest.mark.parametrize("stream", ["reader", "libcuda.output_of('cuStreamCreate', 1)"])
def test_looking_for_idle_memory_breaks_no_foreign_capture(peer, stream):
    peer.run(
        f"""
        captured, relaxed = {stream}, 2
        del block
        libcuda.call("cuStreamBeginCapture_v2", captured, relaxed)
        junk = on(second)
        libcuda.call("cuStreamEndCapture", captured, libcuda.byref(libcuda.c_void_p()))
        """
    )


def test_without_polling_only_a_wait_for_the_device_counts():
    source = """
del block
junk = on(second)
assert junk.data_ptr() != address
torch.cuda.synchronize()
assert on(second).data_ptr() == address
"""
    run_python(f"import torch\nfrom peers import *\n{SETUP}{source}", TORCH_IPCRC_POLL_STREAMS=0)


def test_memory_that_has_changed_streams_is_sent_and_sleeps(peer, spawn):
    receiver = spawn()
    receiver.run("ipcrc.receive(k)", k=peer.get("ipcrc.share(block)"))
    peer.run(
        """
        del block
        eventually(lambda: torch.cuda.ipc_collect() or torch.cuda.memory_allocated() == 64 * MIB)
        moved = on(second)
        second.synchronize()
        assert moved.data_ptr() == address
        ipcrc.sleep()
        ipcrc.wake()
        """
    )
    assert receiver.get("holds(ipcrc.receive(k), -1)", k=peer.get("ipcrc.share(moved)"))


def test_graphs_that_share_a_pool_share_its_memory_on_any_stream(spawn):
    spawn().run(
        """
        x, pool = filled(1, "cuda", 64 * MIB), torch.cuda.graph_pool_handle()
        graphs, results, reserved = [torch.cuda.CUDAGraph() for _ in range(4)], [], []
        for step, graph in enumerate(graphs):
            with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.Stream()):
                results.append((x + step)[:128].clone())
            reserved.append(torch.cuda.memory_reserved())
        assert reserved[-1] - reserved[0] < 8 * MIB
        for graph in graphs:
            graph.replay()
        assert all(holds(result, 1 + step) for step, result in enumerate(results))
        del x, graphs, graph, results
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        """
    )


@pytest.mark.parametrize(("setting", "joins", "blocks"), [(1, 1, 1), (1, 0, 8), (0, 1, 8)])
def test_a_capture_reuses_recorded_blocks_if_told_to_and_safe(spawn, setting, joins, blocks):
    spawn().run(
        """
        torch._C._accelerator_setAllocatorSettings(f"graph_capture_record_stream_reuse:{setting}")
        x, side, graph = filled(1, "cuda", 16 * MIB), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        copies, addresses = [torch.empty_like(x) for _ in range(8)], set()
        with torch.cuda.graph(graph):
            main = torch.cuda.current_stream()
            for step, copy in enumerate(copies):
                passed = x + step
                addresses.add(passed.data_ptr())
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    copy.copy_(passed)
                passed.record_stream(side)
                del passed
                if joins:
                    main.wait_stream(side)
            main.wait_stream(side)
        assert len(addresses) == blocks
        graph.replay()
        assert all(holds(copy, 1 + step) for step, copy in enumerate(copies))
        filled(0, "cuda")
        stats = torch.cuda.memory_stats()
        assert stats["active_bytes.all.current"] == stats["allocated_bytes.all.current"]
        """,
        setting=bool(setting),
        joins=joins,
        blocks=blocks,
    )


READ_WHILE_FREED = """
with held(reader):
    with torch.cuda.device(reader.device):
        libcuda.call("cuMemcpyAsync", copy.data_ptr(), address, block.nbytes, reader)
    del block
    if reader.device_index != 0:
        torch.cuda.synchronize(0)
    junk = on(second)
    second.synchronize()
reader.synchronize()
assert holds(copy, 7)
"""


def test_a_freed_block_stays_while_a_stream_from_before_the_import_reads_it():
    run_python(
        "import torch\nearly = torch.cuda.Stream()\nearly.cuda_stream\n"
        "import torch_ipcrc\nfrom peers import *\n"
        f"{SETUP}assert torch.cuda.get_allocator_backend() == 'ipcrc'\n"
        f"reader = early{READ_WHILE_FREED}"
    )


def test_a_freed_block_stays_while_an_extensions_stream_reads_it(peer):
    # This is what getStreamFromExternal() gives a C++ extension.
    peer.run(
        "raw = libcuda.output_of('cuStreamCreate', 1)\n"
        "reader = torch.cuda.Stream(stream_id=raw, device_index=0, device_type=1)\n"
        f"copy.record_stream(reader){READ_WHILE_FREED}"
    )


@pytest.mark.standin
def test_a_freed_block_stays_while_a_peer_gpu_reads_it():
    source = """
filled(0, "cuda:1").to("cuda:0"), filled(0, "cuda:0").to("cuda:1")
torch.cuda.synchronize(1)
reader = torch.cuda.Stream(1)
"""
    run_python(f"import torch\nfrom peers import *\n{SETUP}{source}{READ_WHILE_FREED}")


def test_a_temporary_stays_for_the_launch_that_follows_its_free(peer):
    # As in an extension that launches a kernel on x.contiguous().data_ptr().
    peer.run(
        """
        from concurrent.futures import ThreadPoolExecutor
        other_thread = ThreadPoolExecutor(1)
        del block
        other_thread.submit(torch.cuda.synchronize).result()
        with held(first):
            libcuda.call("cuMemcpyAsync", copy.data_ptr(), address, copy.nbytes, first)
            junk = other_thread.submit(on, second).result()
            second.synchronize()
        first.synchronize()
        assert holds(copy, 7)
        """
    )


def test_a_temporary_stays_for_a_launch_whose_output_comes_from_another_stream(peer):
    peer.run(
        """
        with torch.cuda.stream(reader):
            offered = filled(0, "cuda", 256 * MIB).data_ptr()
        torch.cuda.synchronize()
        del block
        with torch.cuda.stream(first):
            output = filled(0, "cuda", 256 * MIB)
        assert output.data_ptr() == offered
        with held(first):
            libcuda.call("cuMemcpyAsync", copy.data_ptr(), address, copy.nbytes, first)
            junk = on(second)
            second.synchronize()
        first.synchronize()
        assert holds(copy, 7)
        """
    )


@pytest.mark.gpu
def test_a_freed_block_stays_while_a_green_contexts_stream_reads_it(peer):
    peer.run(
        """
        from torch.cuda.green_contexts import GreenContext
        green = GreenContext.create(num_sms=8, device_id=0)
        reader = green.Stream()
        with torch.cuda.stream(reader):
            filled(0, "cuda").clone()
        """
    )
    peer.run(READ_WHILE_FREED)


def test_looking_for_idle_memory_waits_for_nothing_on_one_hardware_queue():
    source = """
with held(reader):
    del block
    with torch.cuda.stream(second):
        taken = torch.empty_like(copy)
    assert taken.data_ptr() != address
second.synchronize(), reader.synchronize()
assert on(second).data_ptr() == address
"""
    run_python(f"import torch\nfrom peers import *\n{SETUP}{source}", CUDA_DEVICE_MAX_CONNECTIONS=1)


def test_a_thread_that_takes_idle_memory_breaks_no_capture_in_global_mode(peer):
    peer.run(
        """
        from concurrent.futures import ThreadPoolExecutor
        import threading
        done, graphs, began = threading.Event(), [], threading.Event()
        before = torch.cuda.memory_stats()["num_device_free"]

        def take_turns():
            while not done.is_set():
                for stream in first, second:
                    with torch.cuda.stream(stream):
                        torch.empty_like(block)
                began.set()

        with ThreadPoolExecutor(1) as pool:
            turns = pool.submit(take_turns)
            try:
                assert began.wait(60)
                with torch.cuda.stream(reader):
                    for _ in range(200):
                        graphs.append(torch.cuda.CUDAGraph())
                        graphs[-1].capture_begin()
                        copy[:128].add_(1)
                        graphs[-1].capture_end()
            finally:
                done.set()
            turns.result()
        assert torch.cuda.memory_stats()["num_device_free"] > before, "nothing changed streams"
        for graph in graphs:
            graph.replay()
        assert holds(copy[:128], 200)
        """
    )
