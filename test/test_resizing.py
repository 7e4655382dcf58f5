"""Resizing a shared storage lets go of its block, and what can't be sent says why."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from peers import MIB, eventually, filled, held, holds, overwrite_free_memory, run_python
from torch.multiprocessing import reductions

import torch_ipcrc as ipcrc

RESIZES = {
    "to 0 and back": "t.untyped_storage().resize_(0); t.untyped_storage().resize_(4 * MIB)",
    "resize_": "t.resize_(2 * MIB); assert holds(t[:MIB], 7)",
    "set_": "t.set_(t.untyped_storage(), 0, [2 * MIB])",
    "out=": "torch.ones(2 * MIB, dtype=t.dtype, out=t.resize_(0))",
}


@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize("by_ticket", [False, True])
def test_a_holder_that_resizes_lets_go_and_writes_elsewhere(device, spawn, resize, by_ticket):
    peer, tensor = spawn(), filled(7, device)
    if by_ticket:
        peer.run("t = ipcrc.receive(k)", k=ipcrc.share(tensor))
    else:
        peer.run(t=tensor)
    peer.run(RESIZES[resize])
    assert peer.get("holds(t.fill_(8), 8)") and holds(tensor, 7)
    eventually(lambda: ipcrc.ref_count(tensor) == 1)


def test_a_later_message_does_not_get_the_resized_storage(device, spawn, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "_lazy_init", torch.cuda._lazy_init if device == "cuda" else int
    )
    tensor = filled(7, device)
    kept = ipcrc.receive(ipcrc.share(tensor))
    for rebuild in (
        reductions.rebuild_cuda_tensor,
        ipcrc._sharing._reducers._stock["rebuild_cuda_tensor"],
    ):
        first = rebuild(*reductions.reduce_tensor(tensor)[1])
        first.untyped_storage().resize_(0)
        first.untyped_storage().resize_(4 * MIB)
        second = rebuild(*reductions.reduce_tensor(tensor)[1])
        assert second.data_ptr() == kept.data_ptr() != first.data_ptr()


def test_an_owner_that_resizes_leaves_the_block_to_its_holders(device, spawn):
    peer, tensor = spawn(), filled(7, device)
    peer.run(old=tensor)
    tensor.untyped_storage().resize_(0)
    assert [block.in_limbo for block in ipcrc.holders()] == [True]
    tensor.untyped_storage().resize_(4 * MIB)
    overwrite_free_memory(device)
    assert peer.get("holds(old, 7) and holds(new, 8)", new=tensor.fill_(8))


@pytest.mark.cuda
def test_the_block_is_kept_until_the_resize_has_copied_it():
    ticket = ipcrc.share(filled(7, "cuda"))
    received = ipcrc.receive(ticket)
    # So that the resize needs no new memory.
    filled(0, "cuda", 8 * MIB)
    with held():
        received.resize_(2 * MIB)
        assert not ticket.wait_released(0.05)
    assert ticket.wait_released(20) and holds(received[:MIB], 7)


@pytest.mark.parametrize("send", [ForkingPickler.dumps, reductions.reduce_tensor, ipcrc.share])
def test_a_tensor_without_its_memory_says_so(device, send):
    tensor = filled(7, device)
    tensor.untyped_storage().resize_(0 if send is ipcrc.share else 8)
    with pytest.raises((ipcrc.IpcError, ValueError), match="no storage for its elements"):
        send(tensor)
    assert pickle.loads(ForkingPickler.dumps(tensor.new_empty(0, 3))).shape == (0, 3)


def test_a_tensor_that_was_resized_to_nothing_arrives_with_new_memory_as_on_stock(device, spawn):
    peer, tensor = spawn(), filled(7, device)
    tensor.untyped_storage().resize_(0)
    with pytest.warns(RuntimeWarning, match="resized to 0 bytes.*arrives uninitialized"):
        peer.run(t=tensor)
    assert peer.get("holds(t.fill_(8), 8) and t.numel() == MIB")


@pytest.mark.cuda
def test_a_tensor_that_was_made_with_caching_off_says_so():
    run_python(
        """
        import pytest
        from multiprocessing.reduction import ForkingPickler
        from peers import *
        tensor = torch.empty(4, device="cuda")
        for send in ipcrc.share, ForkingPickler.dumps, lambda t: ForkingPickler.dumps(t.untyped_storage()):
            with pytest.raises((ipcrc.IpcError, ValueError), match="Unset PYTORCH_NO_CUDA_MEMORY"):
                send(tensor)
        """,
        PYTORCH_NO_CUDA_MEMORY_CACHING=1,
    )
