"""Rows and tables for the tests of KVTensor."""

import contextlib
import ctypes
import fcntl
import os
import struct
from pathlib import Path

import pytest
import torch

from torch_ipcrc.kv import _layout

IMPORT = "from torch_ipcrc.kv import KVTensor; from kv_tables import *"


@pytest.fixture
def small_blocks(monkeypatch):
    """New tables get tiny blocks and stripes, so that a few rows cross many of each."""
    monkeypatch.setattr(_layout, "BLOCK_BYTES", 512)
    monkeypatch.setattr(_layout, "STRIPE_BYTES", 2048)


def noise(rows, width, dtype, seed=0):
    """Random bits, so NaNs too."""
    shape, high = (rows, width * dtype.itemsize), 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(high, shape, dtype=torch.uint8, generator=generator).view(dtype)


def same_bits(a, b):
    a_bits, b_bits = (x.contiguous().view(torch.uint8) for x in (a, b))
    return a.dtype == b.dtype and torch.equal(a_bits, b_bits)


def stamped(stamp, rows, width):
    """Rows that show which write they are from, and whether they are whole."""
    return torch.full((rows, width), stamp, dtype=torch.int32)


def stamps(rows):
    assert (rows == rows[:, :1]).all(), "a row is torn"
    return rows[:, 0]


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def open_files(folder):
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.startswith(str(folder))]


def enter_own_mounts():
    """Lets a process of one thread mount file systems, which only it sees. False if it may not."""
    user, group, new_user_and_mounts = os.geteuid(), os.getegid(), 0x10020000
    if ctypes.CDLL(None).unshare(new_user_and_mounts) != 0:
        return False
    maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
    try:
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    except PermissionError:
        return False
    return True


def mount(kind, path, options):
    return ctypes.CDLL(None).mount(b"none", os.fsencode(path), kind, 0, options.encode()) == 0


# Not every build of Python names these.
F_OFD_GETLK, F_OFD_SETLK = 36, 37
FLOCK = struct.Struct("hhqqi4x")


@contextlib.contextmanager
def holding_bytes(table, kind, start, length):
    """Locks bytes of the lock file, as another process's call would."""
    with open(f"{table.path}/table.lock", "r+") as file:
        fcntl.fcntl(file, F_OFD_SETLK, FLOCK.pack(kind, 0, start, length, 0))
        yield


def is_locked(table, start, length):
    """A length of 0 means all the rest."""
    with open(f"{table.path}/table.lock") as file:
        answer = fcntl.fcntl(file, F_OFD_GETLK, FLOCK.pack(fcntl.F_WRLCK, 0, start, length, 0))
    return FLOCK.unpack(answer)[0] != fcntl.F_UNLCK
