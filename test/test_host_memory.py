"""Moving a CPU tensor into shareable memory, and what a forked child has of it."""

import mmap
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from peers import MIB, eventually, filled, holds

import torch_ipcrc as ipcrc
from torch_ipcrc._sharing import _host_memory

PREAMBLE = """
def fork(action):
    '''The child runs the action when the result is called, which says whether it went well.'''
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(reader, 1)
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return lambda: os.write(writer, b"!") and os.waitpid(child, 0)[1] == 0

def allocated():
    return ipcrc.stats("cpu")["allocated_bytes"]
"""


@pytest.fixture(autouse=True)
def with_time_to_look(monkeypatch):
    monkeypatch.setattr(_host_memory._Looking, "spent", 0.0)


@pytest.mark.parametrize("side", [0, 1])
def test_either_side_of_a_lazy_clone_can_be_shared(side):
    pair = [original := torch.ones(3), original._lazy_clone()]
    received = ipcrc.receive(ipcrc.share(pair[side]))
    pair[side].add_(1)
    assert holds(received, 2) and holds(pair[1 - side], 1)


def test_other_threads_run_during_a_long_copy():
    tensor, seen = torch.ones(16 * MIB), []
    storage, before, ready = tensor.untyped_storage(), tensor.data_ptr(), threading.Event()

    def watch():
        ready.set()
        # It stops being resizable as the copy begins, and moves as that ends.
        eventually(lambda: not storage.resizable())
        seen.append(storage.data_ptr())

    watcher, interval = threading.Thread(target=watch), sys.getswitchinterval()
    watcher.start()
    ready.wait()
    sys.setswitchinterval(100)
    try:
        ipcrc.share(tensor)
    finally:
        sys.setswitchinterval(interval)
    watcher.join()
    assert seen == [before]


def test_threads_that_share_one_storage_move_it_once():
    tensor = torch.ones(8 * MIB)
    with ThreadPoolExecutor(4) as threads:
        tickets = list(threads.map(ipcrc.share, [tensor[i:] for i in range(4)]))
    received = [ipcrc.receive(ticket).untyped_storage().data_ptr() for ticket in tickets]
    assert received == [tensor.data_ptr()] * 4 and holds(tensor, 1)


def test_parting_a_tensor_from_a_process_that_has_it_from_pytorch_warns(spawn):
    peer, tensor = spawn(), torch.zeros(4)
    peer.run(t=tensor)
    with pytest.warns(RuntimeWarning, match=f"shares writes with process {peer.pid}") as caught:
        received = ipcrc.receive(ipcrc.share(tensor))
    tensor.add_(1)
    assert holds(received, 1) and caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_that_warning_as_an_error_moves_nothing_and_ends_with_the_other_users_drop(spawn):
    peer, tensor, other = spawn(), torch.zeros(4), torch.zeros(4)
    peer.run(t=tensor)
    with pytest.raises(RuntimeWarning):
        ipcrc.share([other, tensor])
    peer.run("t.add_(1); del t")
    assert holds(tensor, 1) and not other.is_shared()
    assert holds(ipcrc.receive(ipcrc.share(tensor)), 1)


def test_parting_a_tensor_from_a_message_on_its_way_warns():
    message = ForkingPickler.dumps(tensor := torch.ones(4))
    with pytest.warns(RuntimeWarning, match="shares writes with an unopened message"):
        ipcrc.share(tensor).revoke()
    assert holds(pickle.loads(message), 1)


def test_a_tensor_is_not_parted_from_a_file_that_it_writes_to(tmp_path):
    path = tmp_path / "my weights"
    path.write_bytes(bytes(16))
    with pytest.raises(ValueError, match=r"shared mapping of .*my weights"):
        ipcrc.share(torch.from_file(str(path), shared=True, size=4))
    private = torch.from_file(str(path), shared=False, size=4)
    buffer = torch.frombuffer(bytearray(16), dtype=torch.float32)
    assert all(holds(tensor, 0) for tensor in ipcrc.receive(ipcrc.share([private, buffer])))


def test_a_tensor_on_a_writable_mapping_is_shared_with_a_warning():
    mapped = torch.frombuffer(mmap.mmap(-1, 16), dtype=torch.float32).fill_(7)
    with pytest.warns(RuntimeWarning, match="shares writes with a shared mapping"):
        assert holds(ipcrc.receive(ipcrc.share(mapped)), 7)


def test_looking_for_other_users_ends_when_its_time_is_spent(monkeypatch):
    looks = []
    monkeypatch.setattr(_host_memory, "_other_user_of_any", looks.append)
    monkeypatch.setattr(_host_memory, "_LOOKING_ALLOWANCE", 0)
    monkeypatch.setattr(_host_memory, "_LOOKING_SHARE", 0)
    for _ in range(3):
        ipcrc.share(torch.zeros(4).share_memory_()).revoke()
    assert len(looks) == 1


@pytest.mark.cuda
def test_a_pinned_tensor_can_be_shared():
    assert holds(ipcrc.receive(ipcrc.share(torch.ones(4).pin_memory())), 1)


def test_a_forked_childs_writes_reach_its_parent(run):
    run(
        """
        tensor = torch.zeros(4).share_memory_()
        ipcrc.share(tensor).revoke()
        assert fork(lambda: tensor.is_shared() and holds(tensor.share_memory_().add_(1), 1))()
        assert holds(tensor, 1)
        """
    )


def test_a_forked_child_is_warned_when_a_send_parts_it_from_its_parent(run):
    run(
        """
        import pytest
        def send():
            with pytest.warns(RuntimeWarning, match="inherited through a fork"):
                return holds(ipcrc.receive(ipcrc.share(tensor)), 7)
        tensor = filled(7, "cpu")
        assert fork(send)()
        """
    )


def test_a_block_is_not_reused_while_a_forked_child_has_it(run):
    run(
        """
        tensor = filled(7, "cpu")
        finish_child = fork(lambda: holds(tensor, 7))
        del tensor
        overwrite_free_memory("cpu")
        assert allocated() == 4 * MIB and finish_child()
        eventually(lambda: allocated() == 0)
        """
    )


def test_a_received_block_is_held_while_a_forked_child_has_it(spawn):
    holder = spawn()
    holder.run(PREAMBLE + "finish_child = fork(lambda: holds(t, 7)); del t", t=filled(7, "cpu"))
    overwrite = [filled(-1, "cpu") for _ in range(4)]
    assert ipcrc.holders()[0].pids == [holder.pid] and holder.get("finish_child()")
    eventually(lambda: ipcrc.holders() == [] and holds(overwrite[0], -1))


def test_a_forked_child_that_drops_what_it_inherited_keeps_nothing(run):
    run(
        """
        tensor = filled(7, "cpu")
        if (child := os.fork()) == 0:
            del tensor
            time.sleep(PATIENCE_S)
            os._exit(0)
        try:
            del tensor
            eventually(lambda: allocated() == 0)
        finally:
            os.kill(child, signal.SIGKILL)
        """
    )


def test_emptying_the_cache_frees_the_pages_around_a_live_tensor(spawn):
    spawn().run(
        """
        def resident_mib():
            return int(Path("/proc/self/status").read_text().split("RssShmem:")[1].split()[0]) >> 10

        filled(1, "cpu", 128 * MIB)
        survivor, before = filled(7, "cpu", 16 * MIB), resident_mib()
        ipcrc.empty_cache()
        assert before - resident_mib() >= 112 and holds(survivor, 7)
        """
    )
