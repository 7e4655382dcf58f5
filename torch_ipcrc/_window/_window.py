"""The ``Window`` class: registering a buffer on every rank, using it, and deregistering it."""

import functools
import os
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._compat import _distributed
from .._errors import IpcError
from .._sharing import PEER_TIMEOUT
from . import _buffers
from ._registry import Registration, Registry, Request

_registries: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Registry]]" = (
    weakref.WeakKeyDictionary()
)


class Window:
    """A buffer on each rank of ``group``, which every rank can write into directly.

    Ranks are counted within the group. Only ``tensor_register`` is collective. With ``symmetric``,
    NCCL may use its symmetric kernels, so a collective must get the same part of the buffer on
    every rank.
    """

    __module__ = "torch_ipcrc"

    def __init__(self, group: "dist.ProcessGroup | None" = None, *, symmetric: bool = True) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("a Window needs a group. Call dist.init_process_group() first.")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be a process group that this rank is in, and is {group!r}."
            )
        if symmetric not in (True, False):
            raise TypeError(f"symmetric must be True or False, and is {symmetric!r}.")
        from ._meeting import meeting_of

        self._group, self._meeting, self._symmetric = group, meeting_of(group), bool(symmetric)
        #: The first argument of ``torch.ops.ipcrc.window_*``. 0 while no tensor is registered.
        self.handle = 0
        #: Why NCCL has not taken the buffer, or None if it has.
        self.nccl_reason: str | None = "no tensor is registered"
        #: Whether NCCL has been asked to run symmetric collectives on it.
        self.nccl_symmetric = False
        # The tensor, if it is owned. The finalizer takes it out, to see who else has its storage.
        self._owned: list[Tensor] = []
        self._close: Any = None

    @property
    def nccl_registered(self) -> bool:
        """Whether NCCL really has the buffer as a window of its own. See ``nccl_reason``."""
        return self.nccl_reason is None

    def __enter__(self) -> "Window":
        return self

    def __exit__(self, *_: object) -> None:
        if self.handle:
            self.tensor_deregister()

    def __reduce__(self) -> Any:
        raise TypeError("a Window can't be pickled or copied. Make one on each rank.")

    def tensor_register(self, tensor: Tensor, owning: bool | None = None) -> None:
        """Makes ``tensor`` this rank's buffer. If it fails on any rank, it raises on all.

        An owning window keeps the tensor alive. That is the default, except under graph capture.
        """
        handle = 0
        try:
            with self._meeting.attempt():
                sweep_registrations()
                self._check(tensor, owning)
                capturing = tensor.is_cuda and _is_capturing(tensor.device)
                keep = not capturing if owning is None else owning
                handle = _native.add_window(tensor, keep, self._meeting.rank, self._meeting.size)
                own = {
                    "dtype": str(tensor.dtype),
                    "device": tensor.device.type,
                    "shape": tensor.shape,
                    "offer": _native.window_offer(handle).hex(),
                    "nccl": tensor.is_cuda and _distributed.nccl_backend(self._group) is not None,
                }
                ranks = self._meeting.gather(own)
                _check_agreement(ranks)
                self._connect(handle, ranks)
                registry, outcome = self._offer_to_nccl(handle, tensor, capturing, ranks)
        except BaseException:
            if handle:
                _native.close_window(handle)
            raise

        shapes = [torch.Size(rank["shape"]) for rank in ranks]
        _buffers.registered[handle] = _buffers.Buffers(tensor.dtype, tensor.device, shapes)
        self.handle, self._owned = handle, [tensor] if keep else []
        self.nccl_reason = outcome if isinstance(outcome, str) else None
        self.nccl_symmetric = isinstance(outcome, Registration) and outcome.symmetric
        self._close = weakref.finalize(
            self, _close, os.getpid(), handle, self._owned, registry, outcome
        )
        self._close.atexit = False
        if capturing and owning is None:
            _warn_not_owning()

    def _check(self, tensor: Tensor, owning: bool | None) -> None:
        if self.handle:
            raise IpcError("this window has a tensor registered already. Deregister it first.")
        if owning not in (None, True, False):
            raise TypeError(f"owning must be True, False or None, and is {owning!r}.")
        _buffers.check_dense("the tensor", tensor)
        for_host, bound = not _distributed.has_only_nccl(self._group), self._group.bound_device_id
        if not (tensor.is_cpu and for_host) and not (
            tensor.is_cuda and bound in (None, tensor.device)
        ):
            wanted = bound or ("a GPU or the CPU" if for_host else "a GPU")
            raise ValueError(
                f"the tensor is on the wrong device, {tensor.device}. Move it to {wanted}."
            )
        if tensor.is_cuda and tensor.numel() and not _native.is_shareable(tensor.untyped_storage()):
            raise ValueError(
                'this CUDA tensor is from another allocator, or from mode="reduce-overhead", so it '
                "can't be shared. Make it with torch_ipcrc.empty()."
            )

    def _connect(self, handle: int, ranks: list[dict[str, Any]]) -> None:
        for rank, theirs in enumerate(ranks):
            _native.connect_window(handle, rank, bytes.fromhex(theirs["offer"]), PEER_TIMEOUT)
        self._meeting.gather(None)
        _native.activate_window(handle)

    def _offer_to_nccl(
        self, handle: int, tensor: Tensor, capturing: bool, ranks: list[dict[str, Any]]
    ) -> tuple[Registry | None, Registration | str]:
        from ._nccl import Communicator

        if not all(rank["nccl"] for rank in ranks):
            return None, "the group does not use NCCL for this device"
        of_group = _registries.setdefault(self._group, {})
        if tensor.device not in of_group:
            of_group[tensor.device] = Registry(Communicator(self._group, tensor.device))
        in_graphs = functools.partial(_native.window_in_graphs, handle) if capturing else None
        request = Request(tensor, _native.extents_under(tensor), self._symmetric, in_graphs)
        return of_group[tensor.device], of_group[tensor.device].add(request, self._meeting)

    def tensor_deregister(self) -> None:
        """Waits for nobody. What streams, graphs and other ranks still use stays until they end."""
        _buffers.buffers_of(self.handle, self._meeting.rank)
        self.handle, self.nccl_reason, self.nccl_symmetric = 0, "no tensor is registered", False
        self._close()

    def get_tensor(self) -> Tensor | None:
        """The registered tensor, if there is one and the window owns it."""
        return self._owned[0] if self._owned else None

    def map_remote_tensor(self, rank: int) -> Tensor:
        """A tensor on that rank's buffer, with no copy."""
        return _buffers.remote_tensor(self.handle, rank)

    def put(self, src: Tensor, rank: int, offset: int = 0) -> None:
        """Copies ``src`` into that rank's buffer, ``offset`` elements in, on the current stream."""
        put = torch.ops.ipcrc.window_put if torch.compiler.is_compiling() else _buffers.put
        put(self.handle, src, rank, offset)

    def signal(self, rank: int) -> None:
        """Releases one ``wait_signal`` of that rank, once the current stream has come this far."""
        signal = torch.ops.ipcrc.window_signal if torch.compiler.is_compiling() else _buffers.signal
        signal(self.handle, rank)

    def wait_signal(self, rank: int) -> None:
        """Holds the current stream back, or for a host buffer this thread, for one signal."""
        compiling = torch.compiler.is_compiling()
        wait = torch.ops.ipcrc.window_wait_signal if compiling else _buffers.wait_signal
        wait(self.handle, rank)


def _check_agreement(ranks: list[dict[str, Any]]) -> None:
    for what in "dtype", "device":
        for rank, theirs in enumerate(ranks):
            if theirs[what] != ranks[0][what]:
                raise ValueError(
                    f"the ranks disagree on the {what}: rank 0 has {ranks[0][what]}, and rank "
                    f"{rank} has {theirs[what]}. Register the same on all."
                )


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _close(
    pid: int,
    handle: int,
    owned: list[Tensor],
    registry: Registry | None,
    outcome: Registration | str,
) -> None:
    del _buffers.registered[handle]
    storage = owned.pop().untyped_storage() if owned else None
    # A forked child releases nothing of its parent's.
    if pid != os.getpid():
        return
    _native.close_window(handle)
    if registry and isinstance(outcome, Registration):
        registry.close(outcome, storage)
    sweep_registrations()


def sweep_registrations() -> None:
    """Lets NCCL forget the buffers whose streams and graphs have finished since their end."""
    for of_group in list(_registries.values()):
        for registry in list(of_group.values()):
            registry.sweep()


@functools.cache
def _warn_not_owning() -> None:
    warnings.warn(
        "a window that is registered during a graph capture does not keep its tensor alive, so "
        "that the graph's pool can reuse the memory. You must keep the buffer alive yourself "
        "until the last put into it has been waited for. Pass owning=True or False to choose.",
        UserWarning,
        stacklevel=3,
    )
