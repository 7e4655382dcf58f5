"""Moves CPU storages into shareable memory, and warns if that ends their sharing with others."""

import bisect
import contextlib
import multiprocessing
import os
import resource
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import UntypedStorage

from .. import _native

_stock_is_shared = UntypedStorage.is_shared
# The start of the name of each file of PyTorch's shared memory.
_TORCH_FILES = "/dev/shm/torch_"
# Seconds to wait for a sender to drop its tensor, which it often does just after the send.
_DROP_WAIT = 0.25
# Looking for a mapping's other users reads /proc, which takes milliseconds for each process. Its
# budget is this many seconds, plus this fraction of the time since the import.
_LOOKING_ALLOWANCE, _LOOKING_SHARE = 1.0, 0.01


class _Looking:
    since = time.monotonic()
    spent = 0.0


_locks: list[threading.RLock] = []


def _make_locks() -> None:
    _locks[:] = [threading.RLock() for _ in range(61)]


_make_locks()
os.register_at_fork(after_in_child=_make_locks)


def move_lock(storage: UntypedStorage) -> threading.RLock:
    """Taken for each move of a storage, PyTorch's too: one move frees what another is copying."""
    # A storage has only one Python object at a time.
    return _locks[id(storage) % len(_locks)]


def make_shareable(storages: Sequence[UntypedStorage]) -> None:
    """Moves all of them, or raises before it has moved any."""
    _check_movable(storages)
    for storage in storages:
        with move_lock(storage):
            if not _native.is_shareable(storage):
                _native.move_to_host_heap(storage)


def warn_if_inherited(storage: UntypedStorage) -> None:
    if _native.is_inherited(storage):
        warnings.warn(
            "this tensor was inherited through a fork, so sending it moves it to other memory, and "
            "it no longer shares writes with the parent. Have the parent send it, by a queue or a "
            "ticket, or send a clone() of it.",
            RuntimeWarning,
            stacklevel=2,
        )


class _Mapping(NamedTuple):
    start: int
    end: int
    name: str


def _check_movable(storages: Sequence[UntypedStorage]) -> None:
    for storage in storages:
        # Only from_file(shared=True) gives it one, and share_memory_() leaves that in its file.
        if storage.filename is not None:
            raise ValueError(
                f"this CPU tensor lies in a shared mapping of {storage.filename}, and sharing it "
                "would move it out, so that its writes no longer arrive there. Share a clone() "
                "of it."
            )
        warn_if_inherited(storage)
    began = time.monotonic()
    if _Looking.spent > _LOOKING_ALLOWANCE + _LOOKING_SHARE * (began - _Looking.since):
        return
    if suspects := list(filter(_may_be_shared, storages)):
        user = _other_user_of_any(suspects)
        _Looking.spent += time.monotonic() - began
        if user is not None:
            warnings.warn(
                f"this CPU tensor moves into shareable memory, and no longer shares writes with "
                f"{user}. Share a clone() of it, or make it with torch_ipcrc.empty().",
                RuntimeWarning,
                stacklevel=5,
            )


def _other_user_of_any(storages: Sequence[UntypedStorage]) -> str | None:
    mappings = _shared_writable_mappings()
    torch_files = set()
    for storage in storages:
        address = storage.data_ptr()
        after = bisect.bisect_right(mappings, address, key=lambda mapping: mapping.start)
        if after == 0 or address >= mappings[after - 1].end:
            continue
        name = mappings[after - 1].name
        if name.startswith(_TORCH_FILES):
            torch_files.add(name)
        # Another thread may have moved it by now.
        elif not (_is_pinned(storage) or _native.is_shareable(storage)):
            return f"a shared mapping of {name}"
    deadline = time.monotonic() + _DROP_WAIT
    while torch_files and (user := _other_user_of(torch_files)):
        if time.monotonic() > deadline:
            return user
        time.sleep(0.01)
    return None


def _is_pinned(storage: UntypedStorage) -> bool:
    # The storage's own method passes an argument that is deprecated, and warns of it.
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).is_pinned()


def _may_be_shared(storage: UntypedStorage) -> bool:
    """False for most storages, without reading all mappings, which takes milliseconds."""
    if _stock_is_shared(storage):
        return True
    # It then has memory of its own, from an allocator.
    if storage.resizable():
        return False
    with move_lock(storage):
        if _native.is_inherited(storage) or _native.is_shareable(storage):
            return False
        # The read makes its first page present.
        storage[0]
        page = storage.data_ptr() // resource.getpagesize()
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            entry = int.from_bytes(os.pread(pages.fileno(), 8, 8 * page), sys.byteorder)
    except OSError:
        return True
    # Bit 63 says that a page is present, and bit 61 that it is a file's or is shared.
    return entry >> 61 != 0b100


def _mappings_of(process: int | str) -> list[list[str]]:
    """The addresses, permissions, offset, device, inode and name of each shared mapping."""
    try:
        text = Path(f"/proc/{process}/maps").read_text(errors="surrogateescape")
    except OSError:
        return []
    return [line.split(maxsplit=5) for line in text.split("\n") if "s " in line[:40]]


def _shared_writable_mappings() -> list[_Mapping]:
    mappings = []
    for addresses, permissions, _, _, _, *name in _mappings_of("self"):
        if "w" in permissions:
            start, end = (int(address, 16) for address in addresses.split("-"))
            mappings.append(_Mapping(start, end, name[0] if name else "memory"))
    return mappings


def _other_user_of(files: set[str]) -> str | None:
    # A storage has one descriptor of its file, and so has each message that is on its way.
    opened = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (name := os.readlink(f"/proc/self/fd/{descriptor}")) in files:
                opened.append(name)
    if len(opened) > len(set(opened)):
        return "an unopened message"
    for pid in _relatives():
        if any(mapping[-1] in files for mapping in _mappings_of(pid)):
            return f"process {pid}"
    return None


def _relatives() -> set[int]:
    """Where PyTorch's shared memory goes: the parent, the children and the rest of the session."""
    pids = {os.getppid(), *(child.pid or 0 for child in multiprocessing.active_children())}
    session = os.getsid(0)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                pids.add(pid)
    return pids - {os.getpid()}
