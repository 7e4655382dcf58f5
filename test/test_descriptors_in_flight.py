"""Linux refuses to pass descriptors while their user has `ulimit -n` of them in unread packets."""

import pytest

import torch_ipcrc as ipcrc

CROWD = """
import ctypes, resource, socket, threading
# Root is exempt until it gives up its capabilities.
header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
assert ctypes.CDLL(None).capset(header, nothing) == 0
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
near, far = socket.socketpair()

def crowd():
    '''Returns whether the kernel has that limit.'''
    try:
        for _ in range(2):
            socket.send_fds(near, [b"x"], [2] * 201)
    except OSError:
        return True
    return False
"""


def crowd(peer):
    if not peer.get("crowd()"):
        pytest.skip("this kernel does not limit descriptors in flight")
    peer.run("threading.Timer(0.2, far.close).start()")


def test_a_first_open_waits_until_it_can_introduce_itself(spawn):
    owner, holder = spawn(), spawn()
    holder.run(CROWD, ticket=owner.get("ipcrc.share(filled(7, 'cpu'))"))
    crowd(holder)
    assert holder.get("holds(ipcrc.receive(ticket), 7)")


def test_an_owner_answers_once_it_can(spawn):
    owner = spawn()
    owner.run(CROWD)
    ticket = owner.get("ipcrc.share(filled(7, 'cpu', 4))")
    crowd(owner)
    assert ipcrc.receive(ticket).tolist() == [7]
