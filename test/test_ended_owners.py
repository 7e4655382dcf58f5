"""What holders and forwarders do among themselves, once a block's owner has ended."""

import os
import signal
import threading
from pathlib import Path

import pytest
from peers import eventually

import torch_ipcrc as ipcrc

# Far more spends than a socket holds.
MANY = 3000


def forward_many(owner, middle, readers=1):
    ticket = owner.get("ipcrc.share([filled(7, 'cpu', 512) for _ in range(n)])", n=MANY)
    return middle.get("ipcrc.share(ipcrc.receive(k), readers=r)", k=ticket, r=readers)


@pytest.mark.parametrize("then", ["stays", "exits"])
def test_a_stopped_forwarder_hears_of_every_open(spawn, then):
    owner, middle, last = spawn(), spawn(), spawn()
    ticket = forward_many(owner, middle, readers=3)
    last.run("kept = ipcrc.receive(k)", k=ticket)
    owner.run("ipcrc.collect()")
    owner.kill()
    eventually(lambda: last.get("ipcrc.ref_count(kept[0])") == 1)
    middle.stop()
    last.run("ipcrc.receive(k); ipcrc.receive(k)")
    threading.Timer(0.2, os.kill, (middle.pid, signal.SIGCONT)).start()
    if then == "exits":
        last.exit()
    assert middle.get("ipcrc.drain(20)")
    eventually(lambda: middle.get("ipcrc.stats('cpu')['imported_bytes']") == 0)


def test_a_forwarder_hears_of_opens_that_the_owner_died_before_seeing(spawn):
    owner, middle, last = spawn(), spawn(), spawn()
    last.run("kept = ipcrc.receive(k)", k=(ticket := forward_many(owner, middle, readers=2)))
    owner.run("ipcrc.collect()")
    owner.stop()
    last.run("ipcrc.receive(k)", k=ticket)
    owner.kill()
    assert middle.get("ipcrc.drain(20)")


def test_a_forwarder_counts_its_own_open_that_the_owner_died_before_seeing(spawn):
    owner = spawn()
    ticket = ipcrc.share(owner.get("filled(7, 'cpu')"))
    owner.stop()
    ipcrc.receive(ticket)
    owner.kill()
    assert ipcrc.drain(20)


def test_ref_count_follows_the_forwards_of_an_ended_owners_block(spawn):
    owner = spawn()
    tensor, other = owner.get("filled(7, 'cpu'), filled(8, 'cpu')")
    first = ipcrc.share(tensor, readers=2)
    owner.kill()
    assert [ipcrc.ref_count(tensor), ipcrc.ref_count(other)] == [3, 1]
    ipcrc.share(tensor, readers=4)
    ipcrc.receive(first)
    assert [ipcrc.ref_count(tensor), ipcrc.ref_count(other)] == [6, 1]
    ipcrc.revoke_unopened()
    assert ipcrc.ref_count(tensor) == 1


def test_no_descriptor_watches_an_owner_that_has_ended(spawn):
    holder = spawn()
    holder.run("""
        kept = []
        for _ in range(5):
            ticket, say = os.pipe()
            if os.fork() == 0:
                os.write(say, bytes(ipcrc.share(filled(7, "cpu", 512))))
                ipcrc.drain(20)
                os._exit(0)
            kept.append(ipcrc.receive(os.read(ticket, 9999)))
            os.wait()
        """)

    def watches_a_process():
        return any(
            "pidfd" in os.path.realpath(fd) for fd in Path(f"/proc/{holder.pid}/fd").iterdir()
        )

    eventually(lambda: not watches_a_process())
    assert holder.get("[holds(tensor, 7) for tensor in kept]") == [True] * 5
    # An owner that still runs is watched, so the check above can tell the two apart.
    holder.run("live = ipcrc.receive(k)", k=spawn().get("ipcrc.share(filled(7, 'cpu', 512))"))
    eventually(watches_a_process)
