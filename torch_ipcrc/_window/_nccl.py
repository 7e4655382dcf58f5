"""A group's NCCL communicator, called through the library that torch has loaded."""

import contextlib
import ctypes
import functools
import math
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._build import _toolchain
from .._compat import _distributed
from .._sharing import wait_until
from . import _interruptible
from ._interruptible import Watch

_POINTER = ctypes.c_void_p
# Constants of cuda.h and nccl.h.
_RELAXED_CAPTURE, _MEMORY_TYPE, _DEVICE_MEMORY = 2, 2, 2
_IN_PROGRESS, _COLL_SYMMETRIC = 7, 1

_Result = TypeVar("_Result")


@functools.cache
def _nccl() -> Any:
    loaded = _toolchain.loaded_library("libnccl")
    if loaded is None:
        return None
    library = ctypes.CDLL(loaded)
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


@functools.cache
def _cuda() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def _beside_captures(device: torch.device) -> Iterator[None]:
    """NCCL waits for a stream of its own, which would break a capture on any other."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    with torch.cuda.device(device):
        _cuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        try:
            yield
        finally:
            _cuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class Communicator:
    """The communicator of one group on one device. ``Registry`` decides what it registers."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = weakref.ref(group), device
        # The streams that were current at a registration.
        self._streams: set[torch.cuda.Stream] = set()
        # NCCL writes a handle from its own thread, perhaps after we have stopped waiting for it.
        self._last_handle = _POINTER()

    def version(self) -> tuple[int, int]:
        """Major and minor, of the library that runs. Zeros if NCCL is linked into torch."""
        code = ctypes.c_int()
        if _nccl() is not None:
            _nccl().ncclGetVersion(ctypes.byref(code))
        return code.value // 10000, code.value // 100 % 100

    def address(self) -> int:
        """0 before the group's first collective on this device, and after its end."""
        group = self._group()
        if group is None or not _distributed.is_alive(group):
            return 0
        with torch.cuda.device(self._device):
            return _distributed.communicator_address(group)

    def blocks(self) -> bool:
        group = self._group()
        assert group is not None
        configured = _distributed.configured_blocking(group)
        return os.environ.get("NCCL_COMM_BLOCKING", str(configured)) != "0"

    def start(self, watch: Watch) -> None:
        """Collective. An empty all-reduce makes the communicator and launches nothing.

        ``eager_connect_single_device`` would also move the group's sends and receives onto it for
        good, where they queue behind each other and behind every collective.
        """
        self._on_a_thread(
            lambda: dist.all_reduce(torch.empty(0, device=self._device), group=self._group()), watch
        )

    def register(
        self, start: int, size: int, symmetric: bool, watch: Watch
    ) -> tuple[int, str | None]:
        """Collective. The handle, or 0, and why NCCL has no window there, or None if it has."""
        stream = torch.cuda.current_stream(self._device)
        if _distributed.is_never_destroyed(stream):
            self._streams.add(stream)
        handle = self._last_handle = _POINTER()
        communicator, flags = _POINTER(self.address()), _COLL_SYMMETRIC if symmetric else 0
        arguments = communicator, _POINTER(start), ctypes.c_size_t(size), ctypes.byref(handle)
        state = ctypes.c_int(
            self._on_a_thread(lambda: _nccl().ncclCommWindowRegister(*arguments, flags), watch)
        )

        def has_finished() -> bool:
            watch()
            failure = _nccl().ncclCommGetAsyncError(communicator, ctypes.byref(state))
            state.value = failure or state.value
            return state.value != _IN_PROGRESS

        if state.value == _IN_PROGRESS:
            wait_until(has_finished, math.inf)
        if state.value:
            return 0, f"ncclCommWindowRegister: {_nccl().ncclGetErrorString(state).decode()}"
        # Without support NCCL reports success, and gives no handle or a plain registration.
        kind = ctypes.c_uint()
        with _beside_captures(self._device):
            _cuda().cuPointerGetAttribute(ctypes.byref(kind), _MEMORY_TYPE, handle)
        unsupported = "it has no symmetric memory on these GPUs, or NCCL_WIN_ENABLE is 0"
        return handle.value or 0, None if kind.value == _DEVICE_MEMORY else unsupported

    def deregister(self, handle: int) -> None:
        # A communicator that has been destroyed has no windows left.
        if communicator := self.address():
            with _beside_captures(self._device):
                _nccl().ncclCommWindowDeregister(_POINTER(communicator), _POINTER(handle))

    def fence(self) -> Callable[[], bool]:
        """Returns a test of whether the streams that may use a buffer have passed this point."""
        events = []
        with _beside_captures(self._device):
            for stream in {torch.cuda.current_stream(self._device), *self._streams}:
                with torch.cuda.stream(stream):
                    if not (torch.cuda.is_current_stream_capturing() or stream.query()):
                        events.append(stream.record_event())

        def has_passed() -> bool:
            with _beside_captures(self._device):
                return all(event.query() for event in events)

        return has_passed

    def _on_a_thread(self, call: Callable[[], _Result], watch: Watch) -> _Result:
        def run() -> _Result:
            # Unlike a device guard, this always makes the context current on a new thread.
            torch.cuda.set_device(self._device)
            with _beside_captures(self._device):
                return call()

        return _interruptible.run(run, watch)
