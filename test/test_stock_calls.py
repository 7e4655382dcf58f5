"""Sharing through PyTorch's own calls, and the form that its messages keep."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from peers import PATIENCE_S, context, eventually, filled, finish, holds
from torch.multiprocessing import reductions

import torch_ipcrc as ipcrc


def add_one(tensor):
    tensor.add_(1)
    finish(tensor.device.type)
    return tensor


def relay(inbox, outbox):
    outbox.put(add_one(inbox.get()))


def put_and_return(queue, device):
    queue.put(filled(7, device))


def test_a_tensor_goes_there_and_back_through_queues(device):
    inbox, outbox, tensor = context.Queue(), context.Queue(), filled(7, device)
    worker = context.Process(target=relay, args=(inbox, outbox))
    worker.start()
    inbox.put(tensor)
    back = outbox.get(timeout=PATIENCE_S)
    worker.join(PATIENCE_S)
    assert back.data_ptr() == tensor.data_ptr() and holds(tensor, 8)


def test_a_pool_works_on_the_callers_tensors(device):
    tensors = [filled(i, device) for i in range(6)]
    with context.Pool(2) as pool:
        results = pool.map(add_one, tensors)
    assert all(holds(tensor, i + 1) for i, tensor in enumerate(tensors))
    assert [r.data_ptr() for r in results] == [t.data_ptr() for t in tensors]


def test_a_spawned_process_gets_its_arguments_on_the_same_memory(device):
    tensor = filled(7, device)
    worker = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(tensor,))
    worker.start()
    worker.join(PATIENCE_S)
    assert worker.exitcode == 0 and holds(tensor, 8)


def test_a_worker_that_puts_and_returns_waits_for_the_open(device, capfd):
    if device == "cuda":
        torch.cuda.init()
    queue = context.Queue()
    worker = context.Process(target=put_and_return, args=(queue, device))
    worker.start()
    eventually(lambda: not queue.empty(), PATIENCE_S)
    worker.join(0.5)
    assert worker.is_alive()
    tensor = queue.get()
    worker.join(PATIENCE_S)
    assert worker.exitcode == 0 and holds(tensor, 7)
    assert capfd.readouterr().err == ""


def test_a_bare_storage_can_be_sent(device, spawn):
    peer, tensor = spawn(), filled(7, device)
    reductions.init_reductions()
    peer.run("s.fill_(0); finish(s.device.type)", s=tensor.untyped_storage())
    assert holds(tensor, 0)
    items = tensor.fill_(0x01010101).untyped_storage()._share_cuda_()
    assert peer.get("torch.UntypedStorage._new_shared_cuda(*items)[5]", items=items) == 1


def test_an_ordinary_cpu_tensor_keeps_pytorchs_pickling(spawn):
    tensor = torch.ones(4)
    assert b"torch_ipcrc" not in bytes(ForkingPickler.dumps(tensor))
    spawn().run("t.add_(1)", t=tensor)
    assert holds(tensor, 2) and ipcrc.holders() == []


def test_share_memory_does_not_move_a_host_tensor_away_from_its_holders():
    tensor = filled(7, "cpu")
    assert tensor.data_ptr() == tensor.share_memory_().data_ptr()
    assert tensor.is_shared()


@pytest.fixture
def wire_form(device, monkeypatch):
    """The arguments of rebuild_cuda_tensor, for a host tensor too."""
    if device == "cuda":
        return lambda tensor: reductions.reduce_tensor(tensor)[1]
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)

    def wire_form(tensor):
        items = tensor.untyped_storage()._share_cuda_()
        geometry = tensor.size(), tensor.stride(), tensor.storage_offset()
        return (
            torch.Tensor,
            *geometry,
            torch.TypedStorage,
            tensor.dtype,
            *items[:4],
            False,
            *items[4:],
        )

    return wire_form


def test_the_wire_form_is_plain_and_only_item_11_changes(device, wire_form):
    tensor = filled(7, device)
    first, second = wire_form(tensor), wire_form(tensor)
    assert [type(item) for item in first[6:]] == [
        int,
        bytes,
        int,
        int,
        bool,
        bytes,
        int,
        bytes,
        bool,
    ]
    assert [i for i in range(15) if first[i] != second[i]] == [11]
    assert holds(reductions.rebuild_cuda_tensor(*pickle.loads(pickle.dumps(first))), 7)


def test_a_second_message_for_an_open_storage_gives_that_storage_and_is_spent(device, wire_form):
    tensor = filled(7, device)
    first, second = (reductions.rebuild_cuda_tensor(*wire_form(tensor)) for _ in range(2))
    assert first.untyped_storage() is second.untyped_storage()
    assert ipcrc.holders()[0].unopened == 0


def test_the_same_arguments_rebuild_again_and_again(device, wire_form):
    tensor = filled(7, device)
    arguments = wire_form(tensor)
    assert all(holds(reductions.rebuild_cuda_tensor(*arguments), 7) for _ in range(3))
    del tensor
    eventually(lambda: ipcrc.holders() == [])


@pytest.mark.parametrize("item", [7, 11])
def test_a_damaged_wire_form_is_refused(device, wire_form, item):
    arguments = list(wire_form(filled(7, device)))
    arguments[item] = arguments[item][:-1]
    with pytest.raises(ipcrc.BadMessageError, match="damaged"):
        reductions.rebuild_cuda_tensor(*arguments)
