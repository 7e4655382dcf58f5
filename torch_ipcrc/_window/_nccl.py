"""Registers a window's buffer with NCCL too, through the library that torch has loaded."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .. import _native, _toolchain

ALIGNMENT = 4096
_POINTER = ctypes.c_void_p
# Constants of cuda.h and nccl.h.
_RELAXED_CAPTURE, _MEMORY_TYPE, _DEVICE_MEMORY = 2, 2, 2
_IN_PROGRESS = 7


@functools.cache
def _nccl() -> ctypes.CDLL | None:
    loaded = _toolchain.loaded_library("libnccl")
    library = ctypes.CDLL(loaded) if loaded else None
    if library is None or not hasattr(library, "ncclCommWindowRegister"):
        return None
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """NCCL waits for a stream of its own, which would break a capture on any other."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _cuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _cuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def backend_of(group: dist.ProcessGroup) -> Any:
    """The group's NCCL back end, or None."""
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(torch.device("cuda"))
        return backend if hasattr(backend, "_comm_ptr") else None
    return None


def _communicator(group: dist.ProcessGroup, device: torch.device) -> int:
    """0 before the group's first collective on this device, and after its end."""
    if group in dist.distributed_c10d._world.pg_map:
        with torch.cuda.device(device), contextlib.suppress(RuntimeError):
            return int(backend_of(group)._comm_ptr())
    return 0


def describe(group: dist.ProcessGroup, tensor: torch.Tensor, capturing: bool) -> dict[str, Any]:
    """This rank's part of what ``obstacle`` needs to know."""
    if not tensor.is_cuda or backend_of(group) is None:
        return {"obstacle": "the group does not use NCCL for this device"}
    if _nccl() is None:
        return {"obstacle": "this torch has no NCCL with windows (2.27 or later) as a library"}
    started = _communicator(group, tensor.device) != 0
    if capturing and not started:
        return {"obstacle": "NCCL can't start during a capture. Run a collective before it"}
    extents = _native.extents_under(tensor)
    if not extents:
        return {"obstacle": "the buffer is empty, or is another process's"}
    if len(extents) > 1 and torch.cuda.nccl.version() < (2, 30):
        return {"obstacle": "the buffer spans several extents. Make it with torch_ipcrc.empty()"}
    layout = [tensor.data_ptr() - extents[0][0], tensor.nbytes, [size for _, size in extents]]
    return {"layout": layout, "started": started}


def obstacle(described: list[dict[str, Any]]) -> str | None:
    """The same on every rank. NCCL's call is collective, and hangs if it fails on only some."""
    for rank, one in enumerate(described):
        if "obstacle" in one:
            return f"on rank {rank}, {one['obstacle']}"
    if any(one != described[0] for one in described):
        return (
            "the ranks' buffers differ in size, or in their place in an extent. Allocate alike on "
            "every rank"
        )
    return None


class Registration:
    """Collective. ``refusal`` says why NCCL did not take the buffer, or is None if it did."""

    def __init__(self, group: dist.ProcessGroup, tensor: torch.Tensor) -> None:
        self._group, self._device, self._handle = group, tensor.device, _POINTER()
        if not _communicator(group, tensor.device):
            backend_of(group).eager_connect_single_device(tensor.device)
        self._communicator = _communicator(group, tensor.device)
        # A buffer that starts elsewhere is registered from the boundary before it.
        before = tensor.data_ptr() % ALIGNMENT
        start, size = _POINTER(tensor.data_ptr() - before), ctypes.c_size_t(before + tensor.nbytes)
        self.refusal = self._call(
            "ncclCommWindowRegister", start, size, ctypes.byref(self._handle), 0
        )
        if self.refusal:
            self._handle = _POINTER()
        elif not self._is_on_device():
            self.refusal = "it has no symmetric memory on these GPUs, or NCCL_WIN_ENABLE is 0"

    def _call(self, name: str, *arguments: Any) -> str | None:
        library = _nccl()
        assert library is not None
        with torch.cuda.device(self._device), _beside_captures():
            result = getattr(library, name)(_POINTER(self._communicator), *arguments)
            # A communicator that does not block says that it is in progress.
            state = ctypes.c_int(result)
            while state.value == _IN_PROGRESS:
                library.ncclCommGetAsyncError(_POINTER(self._communicator), ctypes.byref(state))
        return f"{name}: {library.ncclGetErrorString(state).decode()}" if state.value else None

    def _is_on_device(self) -> bool:
        """Without support NCCL reports success, and gives no handle or a plain registration."""
        kind = ctypes.c_uint()
        _cuda().cuPointerGetAttribute(ctypes.byref(kind), _MEMORY_TYPE, self._handle)
        return kind.value == _DEVICE_MEMORY

    def end(self) -> None:
        # A communicator's end takes its windows along.
        if self._handle and _communicator(self._group, self._device) == self._communicator:
            self._call("ncclCommWindowDeregister", self._handle)
        self._handle = _POINTER()
