"""Sleep of tensors that several processes have, on both back ends."""

import time

import pytest
from peers import eventually

import torch_ipcrc as ipcrc

PREAMBLE = """
import contextlib, os, pickle, resource, warnings
from multiprocessing.reduction import ForkingPickler
import pytest

def record(tag="weights"):
    (found,) = [one for one in ipcrc.regions() if one.tag == tag]
    return found

def is_saved(tensor):
    try:
        return ipcrc.backup_of(tensor) is not None
    except ValueError:
        return False

# A real GPU's descriptors have no name of their own, so there this finds none. On the stand-in,
# the one byte that the allocator has from cuMemAlloc is a file too.
def extent_files():
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    count = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            link = os.readlink(path)
            count += "ipcrc-extent" in link or ("memfd:GPU-" in link and os.stat(path).st_size > 1)
    return count
"""
SENDERS = {
    "ticket": ("bytes(ipcrc.share(weights))", "ipcrc.receive(data)"),
    "stock": ("bytes(ForkingPickler.dumps(weights))", "pickle.loads(data)"),
}


@pytest.fixture
def start(spawn, device):
    def one():
        peer = spawn()
        peer.run(PREAMBLE, device=device)
        return peer

    return one


def send(sender, receiver, way="ticket"):
    sending, opening = SENDERS[way]
    receiver.run(f"with ipcrc.region('weights'): weights = {opening}", data=sender.get(sending))


def make_owner(start, nbytes="4 * MIB"):
    owner = start()
    owner.run(f"with ipcrc.region('weights'): weights = filled(1, device, {nbytes})")
    return owner


@pytest.fixture
def trio(start):
    owner, first, second = make_owner(start), start(), start()
    send(owner, first)
    send(first, second)
    return owner, first, second


def sleep(*peers):
    return [peer.get("ipcrc.sleep('weights', device=device)") for peer in peers]


def wake(*peers):
    for peer in peers:
        peer.run("ipcrc.wake('weights', device=device)")


def add_one(peer):
    peer.run("weights.copy_(weights.cpu() + 1); finish(device)")


@pytest.mark.parametrize("way", SENDERS)
def test_memory_leaves_with_the_last_sleeper_and_has_one_backup(start, way):
    owner, first, second = everyone = make_owner(start), start(), start()
    send(owner, first, way), send(owner, second, way)
    assert sleep(owner, first) == [4 * 2**20] * 2
    assert (
        owner.get("record().kept_awake_by") == first.get("record().kept_awake_by") == [second.pid]
    )
    assert not owner.get("is_saved(weights)")
    add_one(second)

    sleep(second)
    for peer in everyone:
        eventually(lambda peer=peer: peer.get("extent_files()") == 0)
        assert peer.get("record().asleep, record().kept_awake_by") == (True, [])
        assert (
            peer.get("record().nbytes, ipcrc.stats(device)['sleeping_bytes']") == (4 * 2**20,) * 2
        )
    assert sum(peer.get("record().backup_bytes") for peer in everyone) == 4 * 2**20

    wake(first)
    add_one(first)
    wake(owner, second)
    assert all(peer.get("holds(weights, 3)") for peer in everyone)


def test_any_survivor_wakes_it_with_what_the_dead_last_wrote(trio):
    owner, first, second = trio
    sleep(first, second)
    add_one(owner)
    owner.kill()
    eventually(lambda: second.get("is_saved(weights)"))
    wake(first)
    add_one(first)
    first.kill()
    wake(second)
    assert second.get("holds(weights, 3)")


def test_a_sleep_does_not_wait_for_a_stopped_peer_and_takes_nothing_from_it(trio):
    owner, first, second = trio
    second.stop()
    began = time.monotonic()
    sleep(owner, first)
    assert time.monotonic() - began < 10
    second.resume()
    assert second.get("holds(weights, 1)")

    first.stop()
    sleep(second), wake(owner), add_one(owner), sleep(owner), wake(second), add_one(second)
    first.resume()
    wake(first)
    assert first.get("holds(weights, 3)")


def test_an_unopened_message_waits_for_the_wake(start):
    owner, holder = make_owner(start), start()
    ticket = owner.get("ipcrc.share(weights, strict=True)")
    sleep(owner)
    owner.run(
        """
        for send in ipcrc.share, ForkingPickler.dumps:
            with pytest.raises(ipcrc.IpcError, match="asleep in region 'weights'"):
                send(weights)
        """
    )
    with pytest.raises(ipcrc.IpcError, match="region 'weights', which is asleep in every process"):
        holder.run("ipcrc.receive(ticket)", ticket=ticket)
    assert holder.get("extent_files()") == 0
    wake(owner)
    assert holder.get("holds(ipcrc.receive(ticket), 1)")


def test_a_sleeper_hands_over_memory_that_another_has_woken(trio, start):
    owner, first, _ = trio
    ticket = owner.get("ipcrc.share(weights)")
    sleep(*trio), wake(first), add_one(first)
    assert start().get("holds(ipcrc.receive(ticket), 2)", ticket=ticket)


def test_any_sleeper_can_write_the_backup_of_a_tensor_on_several_extents(start):
    owner, holder = start(), start()
    owner.run(
        """
        with ipcrc.region("weights"):
            [filled(0, device, 2 * MIB) for _ in range(3)]
            private, weights = filled(5, device, 3 * MIB), filled(1, device, 3 * MIB)
        """
    )
    send(owner, holder), sleep(owner, holder)
    holder.run("assert holds(ipcrc.backup_of(weights), 1); ipcrc.backup_of(weights[1:]).fill_(2)")
    wake(owner)
    assert owner.get("int(weights[0]), holds(weights[1:], 2), holds(private, 5)") == (1, True, True)


def test_what_is_freed_while_asleep_leaves_no_backup(trio):
    owner, first, second = trio
    sleep(*trio)
    for peer in first, second, owner:
        peer.run("del weights; ipcrc.empty_cache()")
    eventually(lambda: owner.get("ipcrc.holders() == []"))
    owner.run("ipcrc.empty_cache(); ipcrc.wake(device=device)")
    for peer in trio:
        stats = peer.get("ipcrc.stats(device)")
        assert [stats[f"{name}_bytes"] for name in ("backup", "sleeping", "imported")] == [0] * 3


@pytest.mark.cuda
def test_a_wake_without_room_keeps_nothing_and_loses_nothing(spawn):
    owner, holder = spawn(), spawn()
    for peer in owner, holder:
        peer.run(PREAMBLE, device="cuda")
    owner.run(
        "with ipcrc.region('weights'): weights, private = filled(1, device), filled(2, device)"
    )
    send(owner, holder), sleep(holder, owner)
    owner.run(
        """
        torch.cuda.set_per_process_memory_fraction(5 * MIB / torch.cuda.mem_get_info()[1])
        with pytest.raises(torch.OutOfMemoryError, match="Nothing was lost"):
            ipcrc.wake("weights")
        assert is_saved(weights) and torch.cuda.memory_reserved() == 0
        torch.cuda.set_per_process_memory_fraction(1.0)
        ipcrc.wake("weights")
        assert holds(weights, 1) and holds(private, 2)
        """
    )


def test_a_holder_gets_the_descriptors_back_that_it_had_not_kept(spawn):
    owners, holder = [spawn() for _ in range(4)], spawn()
    holder.run(PREAMBLE + "resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96)); held = []")
    for owner in owners:
        owner.run("made = [filled(size, 'cpu', 2 * MIB) for size in range(8)]")
        holder.run("held += ipcrc.receive(ticket)", ticket=owner.get("ipcrc.share(made)"))
    holder.run(
        """
        assert extent_files() == 96 // 4
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert ipcrc.sleep(device="cpu") == 64 * MIB
        """
    )
    for owner in owners:
        owner.kill()
    holder.run("ipcrc.wake(device='cpu'); assert all(holds(t, n % 8) for n, t in enumerate(held))")
