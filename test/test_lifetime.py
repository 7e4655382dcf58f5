"""When a shared block may be reused, between real processes."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from expecttest import assert_expected_inline
from peers import MIB, eventually, filled, finish, holds, overwrite_free_memory

import torch_ipcrc as ipcrc


def in_limbo(device):
    return ipcrc.stats(device)["limbo_bytes"]


def test_writes_are_seen_both_ways(device, spawn):
    peer, tensor = spawn(), filled(7, device)
    assert peer.get("holds(t, 7)", t=tensor)
    peer.run("t.fill_(8); finish(t.device.type)")
    assert holds(tensor, 8)


def test_a_block_lives_until_its_holder_drops_it(device, spawn):
    peer = spawn()
    peer.run(t=filled(7, device))
    junk = overwrite_free_memory(device)
    assert peer.get("holds(t, 7)")
    assert in_limbo(device) == 4 * MIB
    del junk
    peer.run("del t")
    eventually(lambda: in_limbo(device) == 0)


def test_an_unopened_message_keeps_its_block(device, spawn):
    message = bytes(ForkingPickler.dumps(filled(7, device)))
    junk = overwrite_free_memory(device)
    assert spawn().get("holds(__import__('pickle').loads(m), 7)", m=message)
    assert holds(junk[0], -1)


@pytest.mark.parametrize("end", ["kill", "exit"])
def test_a_holder_that_ends_leaks_nothing(device, spawn, end):
    ipcrc.empty_cache()
    before = ipcrc.stats(device)["reserved_bytes"]
    peer = spawn()
    peer.run(t=filled(7, device, 64 * MIB))
    assert in_limbo(device) == 64 * MIB
    getattr(peer, end)()
    ipcrc.empty_cache()
    assert ipcrc.stats(device)["reserved_bytes"] == before


def test_a_stopped_holder_keeps_its_block_and_holds_nobody_up(device, spawn):
    stopped, other = spawn(), spawn()
    stopped.run("del dropped", t=filled(7, device), dropped=filled(1, device, 64 * MIB))
    stopped.stop()
    ipcrc.empty_cache()
    assert other.get("holds(t, 2)", t=filled(2, device))
    junk = overwrite_free_memory(device)
    stopped.resume()
    assert stopped.get("holds(t, 7)") and holds(junk[0], -1)


def test_a_tensor_outlives_its_killed_owner_and_then_frees_its_memory(device, spawn):
    owner = spawn()
    tensor = owner.get("filled(7, device)", device=device)
    assert holds(tensor, 7)
    owner.kill()
    junk = overwrite_free_memory(device)
    assert holds(tensor, 7) and holds(junk[0], -1)
    assert ipcrc.ref_count(tensor) == 1
    del tensor
    eventually(lambda: ipcrc.stats(device)["imported_bytes"] == 0)


def test_a_message_whose_owner_was_killed_before_the_first_open_raises(device, spawn):
    owner = spawn()
    ticket = owner.get("ipcrc.share(filled(7, device))", device=device)
    owner.kill()
    with pytest.raises(ipcrc.PeerGoneError, match=f"4 MiB block of process {owner.pid}, which has"):
        ipcrc.receive(ticket)


def test_a_stopped_owner_is_a_timeout_and_nothing_is_lost(device, spawn):
    owner = spawn()
    ticket = owner.get("ipcrc.share(filled(7, device))", device=device)
    owner.run("finish(device)")
    owner.stop()
    with pytest.raises(ipcrc.PeerTimeoutError, match=f"process {owner.pid} did not answer"):
        ipcrc.receive(ticket, timeout=0.1)
    owner.resume()
    assert holds(ipcrc.receive(ticket), 7)


def test_one_message_opened_by_two_holders_needs_both_to_drop(device, spawn):
    first, second = spawn(), spawn()
    message = bytes(ForkingPickler.dumps(filled(7, device)))
    for peer in first, second:
        peer.run("import pickle; t = pickle.loads(m)", m=message)
    first.run("del t")
    junk = overwrite_free_memory(device)
    assert second.get("holds(t, 7)") and holds(junk[0], -1)


def test_a_message_opens_where_it_was_made_even_from_limbo(device):
    tensor = filled(7, device)
    address, message = tensor.data_ptr(), ForkingPickler.dumps(tensor)
    del tensor
    again = pickle.loads(message)
    junk = overwrite_free_memory(device)
    assert again.data_ptr() == address and holds(again, 7) and holds(junk[0], -1)
    assert ipcrc.ref_count(again) == 1


def test_a_message_for_a_freed_block_raises(device, spawn):
    peer = spawn()
    peer.run("ipcrc.receive(ticket)", ticket=ipcrc.share(filled(7, device)))
    eventually(lambda: in_limbo(device) == 0)
    successor = filled(8, device)
    ipcrc.share(successor)
    with pytest.raises(ipcrc.StaleMessageError) as raised:
        peer.run("ipcrc.receive(ticket)")
    assert_expected_inline(
        str(raised.value).replace(str(os.getpid()), "N"),
        """this message is for a 4 MiB block that process N has since freed. Keep the tensor alive until it is opened, or send it with share(tensor, readers=N).""",
    )
    del successor


def test_a_received_tensor_is_sent_on_without_a_copy(device, spawn):
    middle, last, tensor = spawn(), spawn(), filled(7, device)
    last.run(
        "t = ipcrc.receive(ticket).fill_(8); finish(t.device.type)",
        ticket=middle.get("ipcrc.share(t)", t=tensor),
    )
    assert holds(tensor, 8)
    assert ipcrc.holders()[0].pids == sorted([middle.pid, last.pid])


def test_killing_the_middle_of_a_chain_harms_nobody(device, spawn):
    middle, last = spawn(), spawn()
    ticket = middle.get("ipcrc.share(t)", t=filled(7, device))
    middle.kill()
    junk = overwrite_free_memory(device)
    assert last.get("holds(ipcrc.receive(ticket), 7)", ticket=ticket) and holds(junk[0], -1)
    eventually(lambda: in_limbo(device) == 0)


@pytest.mark.parametrize("owner_dies", ["before the send", "before the open"])
def test_a_tensor_is_sent_on_after_its_owner_is_killed(device, spawn, owner_dies):
    owner, last = spawn(), spawn()
    tensor = owner.get("filled(7, device)", device=device)
    assert holds(tensor, 7)
    if owner_dies == "before the send":
        owner.kill()
    ticket = ipcrc.share(tensor)
    del tensor
    owner.kill()
    ipcrc.empty_cache()
    assert last.get("holds(t := ipcrc.receive(ticket), 7)", ticket=ticket)
    assert ipcrc.drain(20)
    eventually(lambda: ipcrc.stats(device)["imported_bytes"] == 0)
    assert last.get("holds(t, 7)")


def test_ref_count_is_the_same_from_every_side(device, spawn):
    first, second, tensor = spawn(), spawn(), filled(7, device)
    assert ipcrc.ref_count(tensor) == 1
    ticket = ipcrc.share(tensor, readers=2)
    assert ipcrc.ref_count(tensor) == 3
    assert first.get("ipcrc.ref_count(t := ipcrc.receive(k))", k=ticket) == 3
    first.run("again = ipcrc.receive(k)")
    assert ipcrc.ref_count(tensor[5:]) == 2
    assert second.get("ipcrc.ref_count(t := ipcrc.receive(k))", k=ticket) == 3
    del tensor
    assert second.get("ipcrc.ref_count(t)") == 2
    first.kill()
    assert second.get("ipcrc.ref_count(t)") == 1


def test_holders_describes_each_shared_block(device, spawn):
    peer, tensor = spawn(), ipcrc.empty(1000, dtype=torch.uint8, device=device)
    assert ipcrc.holders() == []
    peer.run("t = ipcrc.receive(k)", k=ipcrc.share(tensor, readers=3))
    [block] = ipcrc.holders()
    assert block == ipcrc.SharedBlock(1000, tensor.device, [peer.pid], 2, False, block["age_s"])
    del tensor
    [later] = ipcrc.holders()
    assert later.in_limbo and 0 < block.age_s < later.age_s < 90


def test_the_owners_empty_cache_unmaps_the_holders_cache(device, spawn):
    peer = spawn()
    peer.run("del t", t=filled(7, device, 64 * MIB))
    assert peer.get("ipcrc.stats(device)['imported_bytes']", device=device) >= 64 * MIB
    eventually(lambda: in_limbo(device) == 0)
    ipcrc.empty_cache()
    assert peer.get("ipcrc.stats(device)['imported_bytes']") < 64 * MIB


def test_a_holders_empty_cache_unmaps_only_idle_imports(device, spawn):
    owner = spawn()
    kept, dropped = owner.get("[filled(7, device, 64 * MIB) for _ in 'ab']", device=device)
    del dropped
    finish(device)
    ipcrc.empty_cache()
    assert ipcrc.stats(device)["imported_bytes"] == 64 * MIB
    assert holds(kept, 7)


@pytest.mark.no_standin("extents that take no descriptor")
def test_thousands_of_blocks_need_few_descriptors(device, spawn):
    owner, holder = spawn(), spawn()
    for peer in owner, holder:
        peer.run("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    ticket = owner.get(
        "ipcrc.share([ipcrc.empty(MIB // 2, device=d) for _ in range(3000)])", d=device
    )
    assert holder.get("len({t.data_ptr() for t in ipcrc.receive(k, timeout=80)})", k=ticket) == 3000


def test_a_block_with_64_holders_waits_for_the_last(spawn):
    peers, tensor = [spawn() for _ in range(64)], filled(7, "cpu", 4096)
    for peer in peers:
        peer.run(t=tensor)
    assert ipcrc.ref_count(tensor) == 65
    del tensor
    for index, peer in enumerate(peers[1:]):
        peer.kill() if index % 2 else peer.run("del t")
    assert [block.pids for block in ipcrc.holders()] == [[peers[0].pid]]
    junk = overwrite_free_memory("cpu", 4096)
    assert peers[0].get("holds(t, 7)") and holds(junk[0], -1)
    peers[0].kill()
    assert ipcrc.holders() == []


def test_a_message_that_is_thrown_away_is_shown_and_can_be_freed(device):
    lost = ForkingPickler.dumps(filled(7, device))
    assert [(block.unopened, block.in_limbo) for block in ipcrc.holders()] == [(1, True)]
    assert ipcrc.revoke_unopened() == 1 and ipcrc.holders() == []
    with pytest.raises(ipcrc.StaleMessageError):
        ForkingPickler.loads(lost)


@pytest.mark.gpu
def test_memory_reaches_the_driver_with_no_call_from_the_holder(spawn):
    owner, holder = spawn(), spawn()
    holder.run("filled(0, 'cuda')")
    ticket = owner.get("ipcrc.share(filled(7, 'cuda', 1024 * MIB))")
    holder.run("assert ipcrc.receive(k)[-1] == 7", k=ticket)
    owner.run("eventually(lambda: torch.cuda.memory_allocated() == 0); torch.cuda.empty_cache()")
    assert owner.get("torch.cuda.memory_reserved()") == 0
    assert holder.get("ipcrc.stats()['imported_bytes']") == 0


@pytest.mark.parametrize("route", ["direct", "own", "forwarded", "forwarded after the owner's end"])
def test_an_expired_message_says_so(spawn, route):
    owner, middle = spawn(), spawn()
    if route.startswith("forwarded"):
        sender = middle
        middle.run("t = ipcrc.receive(k)", k=owner.get("ipcrc.share(filled(7, 'cpu'))"))
    else:
        sender = owner
        owner.run("t = filled(7, 'cpu')")
    if route.endswith("end"):
        owner.kill()
    ticket = sender.get("ipcrc.share(t, ttl=0.02)")
    sender.run("del t; assert ipcrc.drain(20)")
    if not route.endswith("end"):
        owner.run("eventually(lambda: not ipcrc.holders())")
    with pytest.raises(ipcrc.StaleMessageError) as raised:
        (owner if route == "own" else spawn()).run("ipcrc.receive(k)", k=ticket)
    assert_expected_inline(
        str(raised.value).replace(str(sender.pid), "N"),
        """this message has expired, and process N no longer keeps its 4 MiB block. Open it sooner, or send it with a longer ttl or TORCH_IPCRC_MESSAGE_TTL.""",
    )


def test_a_message_that_is_revoked_in_time_does_not_say_that_it_expired():
    ticket = ipcrc.share(filled(7, "cpu"), ttl=1000)
    ticket.revoke()
    with pytest.raises(ipcrc.StaleMessageError, match="has since freed"):
        ipcrc.receive(ticket)
