"""A strict ticket opens as often as it has reads, and no more."""

import time

import pytest
from peers import filled, finish, holds

import torch_ipcrc as ipcrc

OPENS = """
def opens(ticket):
    try:
        held.append(ipcrc.receive(ticket))
    except ipcrc.StaleMessageError as error:
        assert "is strict" in str(error) or "has expired" in str(error)
        return False
    return True

held = []
"""


@pytest.fixture
def reader(spawn):
    peer = spawn()
    peer.run(OPENS)
    return peer


@pytest.mark.parametrize("end", ["reads", "revoke", "ttl"])
def test_nobody_opens_it_once_it_is_released(reader, device, end):
    weights = [filled(1, device), filled(2, device)]
    ticket = ipcrc.share(weights, readers=2, ttl=1 if end == "ttl" else None, strict=True)
    assert holds(ipcrc.receive(ticket)[1], 2)
    if end == "reads":
        reader.run(
            "assert opens(ticket); held.clear(); finish(device)", ticket=ticket, device=device
        )
    elif end == "revoke":
        ticket.revoke()
    finish(device)
    assert ticket.wait_released(timeout=20)
    assert not reader.get("opens(ticket)", ticket=ticket)
    with pytest.raises(ipcrc.StaleMessageError):
        ipcrc.receive(ticket)


def test_racing_readers_get_exactly_its_reads(spawn):
    readers = [spawn() for _ in range(3)]
    weights = [filled(1, "cpu", 512) for _ in range(3)]
    tickets = [ipcrc.share(weights, readers=2, strict=True) for _ in range(200)]
    race = """
import threading
results = []
thread = threading.Thread(target=lambda: results.extend(map(opens, tickets)))
threading.Timer(at - __import__("time").time(), thread.start).start()
"""
    at = time.time() + 0.3
    for reader in readers:
        reader.run(OPENS + race, tickets=tickets, at=at)
    results = [r.get("eventually(lambda: len(results) == 200), results")[1] for r in readers]
    assert {sum(opened) for opened in zip(*results, strict=True)} == {2}
    assert ipcrc.drain(timeout=5)


@pytest.mark.parametrize("owner_ends", [False, True])
def test_a_forwarder_can_send_one_too(spawn, reader, owner_ends):
    owner = spawn()
    received = ipcrc.receive(owner.get("ipcrc.share(filled(1, 'cpu'))"))
    ticket = ipcrc.share(received, strict=True)
    if owner_ends:
        owner.kill()
    assert reader.get("opens(ticket), opens(ticket)", ticket=ticket) == (True, False)


def test_a_receive_that_times_out_spends_no_read(spawn, reader):
    owner = spawn()
    owner.run("weights = filled(1, 'cpu')")
    reader.run("opens(ticket)", ticket=owner.get("ipcrc.share(weights)"))
    ticket = owner.get("ipcrc.share(weights, strict=True)")
    owner.stop()
    with pytest.raises(ipcrc.PeerTimeoutError):
        reader.run("ipcrc.receive(ticket, timeout=0.05)", ticket=ticket)
    time.sleep(0.01)
    owner.resume()
    assert reader.get("opens(ticket), opens(ticket)") == (True, False)


def test_it_is_not_released_while_a_receiver_has_sent_it_on(spawn, reader):
    relay, weights = spawn(), filled(1, "cpu")
    strict, plain = ipcrc.share(weights, strict=True), ipcrc.share(weights)
    relay.run("ipcrc.receive(plain)", plain=plain)
    sent_on = relay.get("ipcrc.share(ipcrc.receive(ticket), strict=True)", ticket=strict)
    assert plain.wait_released(timeout=20) and not strict.wait_released(timeout=0.05)
    relay.kill()
    assert not strict.wait_released(timeout=0.05)
    reader.run("assert opens(ticket); held.clear()", ticket=sent_on)
    assert strict.wait_released(timeout=20) and sent_on.wait_released(timeout=20)
