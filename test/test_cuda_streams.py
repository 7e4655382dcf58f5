"""Stream order between processes, on a real GPU. test/core covers it on the test driver."""

from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from peers import MIB, busy, eventually, filled, held, holds, overwrite_free_memory, run_python

import torch_ipcrc as ipcrc

pytestmark = pytest.mark.cuda


@pytest.fixture
def warm_peer(spawn):
    """A peer with a context and loaded kernels: loading one waits for the GPU, and hides races."""

    def start():
        peer = spawn()
        peer.run("holds(filled(0, 'cuda').clone(), 0); busy(0); side = torch.cuda.Stream()")
        return peer

    holds(filled(0, "cuda").clone(), 0)
    busy(0)
    return start


def test_each_open_sees_what_the_sender_had_queued(warm_peer):
    peer, tensor = warm_peer(), filled(0, "cuda")
    # All but the first are hits in PyTorch's cache.
    for value in 1, 2, 3:
        busy(0.3)
        assert peer.get("holds(t, v)", t=tensor.fill_(value), v=value)


def test_a_forward_waits_for_the_owner_though_the_forwarder_is_killed(warm_peer):
    middle, last, tensor = warm_peer(), warm_peer(), filled(0, "cuda")
    busy(3)
    ticket = middle.get("ipcrc.share(t)", t=tensor.fill_(7))
    middle.kill()
    assert last.get("holds(ipcrc.receive(k), 7)", k=ticket)


@pytest.mark.parametrize(
    "how", ["t.record_stream(side)", "torch.from_dlpack(t).record_stream(side)"]
)
def test_a_block_is_not_reused_under_a_holders_side_stream(warm_peer, how):
    peer = warm_peer()
    peer.run(
        f"""
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            busy(1)
            copy = t.clone()
        {how}
        del t
        """,
        t=filled(7, "cuda"),
    )
    junk = overwrite_free_memory("cuda")
    assert peer.get("side.synchronize() or holds(copy, 7)") and holds(junk[0], -1)
    eventually(lambda: ipcrc.holders() == [])


def test_thousands_of_sends_and_drops_do_not_wait_for_a_running_kernel(warm_peer):
    peer, tensors = warm_peer(), [filled(i, "cuda", 512) for i in range(3000)]
    received = ipcrc.receive(peer.get("ipcrc.share([filled(0, 'cuda', 512) for _ in range(3000)])"))
    torch.cuda.synchronize()
    with held():
        tensors[-1].fill_(-5)
        tickets = [ipcrc.share(tensor) for tensor in tensors]
        del received
    assert peer.get("holds(ipcrc.receive(k), -5)", k=tickets[-1])
    peer.run("eventually(lambda: ipcrc.holders() == [])")


def test_a_stream_that_waits_for_a_killed_sender_goes_on_and_says_so(warm_peer, capfd):
    sender, before = warm_peer(), ipcrc.stats("cuda")["waits_given_up"]
    tensor = sender.get("(t := filled(0, 'cuda'), busy(20), t.fill_(7))[0]")
    assert not torch.cuda.current_stream().query()
    sender.kill()
    torch.cuda.synchronize()
    assert holds(tensor, 0) and ipcrc.stats("cuda")["waits_given_up"] == before + 1
    assert "data may be incomplete" in capfd.readouterr().err


def test_a_killed_holders_kernels_never_write_into_the_blocks_next_use(warm_peer):
    peer = warm_peer()
    peer.run("for _ in range(400): busy(0.005); t.fill_(9)", t=filled(7, "cuda", 64 * MIB))
    peer.process.kill()
    eventually(lambda: ipcrc.stats("cuda")["limbo_bytes"] == 0)
    junk = overwrite_free_memory("cuda", 64 * MIB)
    peer.process.join()
    assert all(holds(tensor, -1) for tensor in junk)


def test_a_drop_during_a_capture_waits_for_its_end_and_a_send_raises(warm_peer):
    owner, graph = warm_peer(), torch.cuda.CUDAGraph()
    received, own = owner.get("filled(7, 'cuda')"), filled(1, "cuda")
    with torch.cuda.graph(graph):
        own.add_(1)
        del received
        with pytest.raises(ipcrc.IpcError, match="Send it after a replay"):
            ipcrc.share(own)
        assert owner.get("len(ipcrc.holders())") == 1
    owner.run("eventually(lambda: ipcrc.holders() == [])")
    graph.replay()
    assert holds(own, 2)


def test_a_receiver_that_sees_no_gpu_names_the_one_it_needs():
    ticket = ipcrc.share(filled(7, "cuda"))
    source = f"import torch_ipcrc; torch_ipcrc.receive({bytes(ticket)!r})"
    error = run_python(source, check=False, CUDA_VISIBLE_DEVICES="").stderr
    assert f"GPU-{torch.cuda.get_device_properties(0).uuid}, which this process can't see" in error
    source = f"import pickle, torch_ipcrc; pickle.loads({bytes(ForkingPickler.dumps(filled(7, 'cuda')))!r})"
    assert "can't see" in run_python(source, check=False, CUDA_VISIBLE_DEVICES="").stderr


def test_a_receiver_without_the_package_gets_an_error():
    items = filled(7, "cuda").untyped_storage()._share_cuda_()
    source = f"import torch; torch.cuda.init(); torch.UntypedStorage._new_shared_cuda(*{items!r})"
    # Where the package is installed, its entry point would open the message.
    result = run_python(source, check=False, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "RuntimeError" in result.stderr


def test_a_send_waits_for_what_its_otherwise_idle_stream_waits_for(warm_peer):
    peer, tensor, side = warm_peer(), filled(0, "cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        busy(1)
        tensor.fill_(7)
    torch.cuda.current_stream().wait_stream(side)
    assert peer.get("holds(t, 7)", t=tensor)


def test_a_stream_that_waits_for_a_stopped_sender_stalls_no_other_thread():
    run_python(
        """
        from peers import *
        import threading
        sender, side = Peer(), torch.cuda.Stream()
        sender.run("t = filled(1, 'cuda'); busy(0); finish('cuda')")
        assert holds(sender.get("t"), 1) and holds(filled(3, "cuda"), 3)
        tensor = sender.get("busy(15) or t.fill_(2)")
        sender.stop()
        def work():
            with torch.cuda.stream(side):
                done.append(holds(filled(3, "cuda"), 3))
        done, other = [], threading.Thread(target=work)
        other.start()
        other.join()
        assert done == [True] and ipcrc.stats()["waits_given_up"] == 0
        torch.cuda.synchronize()
        assert ipcrc.stats()["waits_given_up"] == 1
        sender.kill()
        """,
        TORCH_IPCRC_STREAM_TIMEOUT=3,
    )
