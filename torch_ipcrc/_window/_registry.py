"""Which buffers a communicator has as windows, and how the ranks agree on one more.

NCCL assumes that all ranks have the same windows, and checks nothing:

- Before 2.30 a rank skips the exchange of an extent that one of its windows lies in already.
- Each rank alone finds a window's place in the multicast space, first fit.
- Each rank alone picks a collective's kernel, by the window that its tensor lies in.

So ranks compare their registrations before each new one. And a registration ends with the buffer's
storage, not with the ``Window``: ranks close windows when they like, and may go on to run
collectives on the buffer, or to replay them.
"""

import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _native
from .._compat import _storages
from .._sharing import wait_until
from ._release import before_release

if TYPE_CHECKING:
    from ._meeting import Meeting
    from ._nccl import Communicator

ALIGNMENT = 4096
# Seconds to wait for the streams at a buffer's last drop: by its Window, and by the program.
CLOSING_PATIENCE, DROPPING_PATIENCE = 0.05, 10.0


class Request(NamedTuple):
    tensor: torch.Tensor
    # The extents under the tensor, each as its address and size.
    extents: list[tuple[int, int]]
    symmetric: bool
    # During a capture, tells whether a graph still uses the window. Otherwise None.
    in_graphs: Callable[[], bool] | None

    @property
    def span(self) -> range:
        """A buffer is registered from the boundary at or before its start."""
        address = self.tensor.data_ptr()
        return range(address - address % ALIGNMENT, address + self.tensor.nbytes)


@dataclasses.dataclass(eq=False)
class Registration:
    # The same on every rank.
    number: int
    symmetric: bool
    # Whether the ranks had the same registrations, so that it has one multicast offset on all.
    in_step: bool

    handle: int
    span: range
    first_extent: int
    # NCCL would go on using the memory that a sleep gives up.
    keeps_awake: object
    # A graph's pool reuses a dropped buffer, so one from a capture ends with its graphs instead.
    in_graphs: Callable[[], bool] | None = None
    storage: Callable[[], torch.UntypedStorage | None] = lambda: None
    # Set once no new work can use the buffer. Tells whether the earlier work has finished.
    fence: Callable[[], bool] | None = None


class Registry:
    """The registrations of one communicator, oldest first."""

    def __init__(self, communicator: "Communicator") -> None:
        self._communicator, self._pid = communicator, os.getpid()
        self._live: list[Registration] = []
        self._count = 0
        # Whether a call was given up on, which may still be running inside NCCL.
        self._abandoned = False
        # Storages that only we keep, until their fence has passed.
        self._kept: list[tuple[torch.UntypedStorage, Callable[[], bool]]] = []
        self._lock = threading.Lock()

    def add(self, request: Request, meeting: "Meeting") -> Registration | str:
        """Collective. All ranks get a registration, or the same reason why there is none."""
        self.sweep()
        try:
            # No registration may end between this rank's description and its call of NCCL.
            with self._lock:
                ranks = meeting.gather(self._describe(request))
                return _obstacle(ranks) or self._add_agreed(request, ranks, meeting)
        finally:
            self.sweep()

    def _describe(self, request: Request) -> dict[str, Any]:
        if obstacle := self._own_obstacle(request):
            return {"obstacle": obstacle}
        span, first_extent = request.span, request.extents[0][0]
        by_extent = self._communicator.version() < (2, 30)
        neighbours = [
            one
            for one in self._live
            if (by_extent and one.first_extent == first_extent)
            or (one.span.start < span.stop and span.start < one.span.stop)
        ]
        # Of the windows that start at one address, NCCL sees the newest.
        seen = [one for one in neighbours if one.span.start == span.start][-1:]
        same = [one for one in seen if one.span == span and not (one.in_graphs or one.fence)]
        offset = request.tensor.data_ptr() - first_extent
        return {
            "layout": [offset, request.tensor.nbytes, [size for _, size in request.extents]],
            "started": self._communicator.address() != 0,
            "neighbours": [one.number for one in neighbours],
            "same": [one.number for one in same],
            "live": [one.number for one in self._live],
            "symmetric": request.symmetric,
            # A symmetric window must hold no other tensor, in front of the buffer or after a reuse.
            "exclusive": offset % ALIGNMENT == 0 and request.in_graphs is None,
        }

    def _own_obstacle(self, request: Request) -> str | None:
        version = self._communicator.version()
        # In 2.27 the end of one window unmaps the others in its extent.
        if version < (2, 28):
            return "this torch has no NCCL 2.28 or later as a library"
        if self._abandoned:
            return "an earlier registration was interrupted inside NCCL. Make a new group"
        if request.in_graphs and not self._communicator.address():
            return "NCCL can't start during a capture. Run a collective before it"
        if request.in_graphs and version < (2, 30) and not self._communicator.blocks():
            return "a non-blocking communicator would break the capture. Register before it"
        if not request.extents:
            return "the buffer is empty, or is another process's"
        if _native.is_own_classic(request.tensor):
            return "the buffer is classic memory. Make it in a region of mapped memory"
        if len(request.extents) > 1 and version < (2, 30):
            return "the buffer spans several extents. Make it with torch_ipcrc.empty()"
        return None

    def _add_agreed(
        self, request: Request, ranks: list[dict[str, Any]], meeting: "Meeting"
    ) -> Registration | str:
        wanted = all(rank["symmetric"] for rank in ranks)
        if _alike(ranks, "same"):
            for one in self._live:
                if one.number in ranks[0]["same"] and (wanted or not one.symmetric):
                    return one
        in_step = _alike(ranks, "live") and all(one.in_step for one in self._live)
        symmetric = wanted and in_step and all(rank["exclusive"] for rank in ranks)
        span = request.span
        self._count += 1
        # The flag stays set if either of the next two calls raises.
        self._abandoned = True
        if not ranks[0]["started"]:
            self._communicator.start(meeting.watch())
        handle, refusal = self._communicator.register(
            span.start, len(span), symmetric, meeting.watch()
        )
        self._abandoned = False
        # It counts as unused until every rank is known to have it.
        awake = _native.keep_awake(request.tensor.untyped_storage())
        first_extent = request.extents[0][0]
        added = Registration(
            self._count, symmetric, in_step, handle, span, first_extent, awake, fence=lambda: True
        )
        if handle:
            self._live.append(added)
        if refusal := next(filter(None, meeting.gather(refusal)), None):
            return str(refusal)
        added.fence, added.in_graphs = None, request.in_graphs
        if not added.in_graphs:
            storage = request.tensor.untyped_storage()
            added.storage = weakref.ref(storage)
            before_release(storage, functools.partial(self._dropped, added))
        return added

    def close(self, registration: Registration, storage: torch.UntypedStorage | None) -> None:
        """For the end of a ``Window``, with the storage that it owned. It waits for no peer."""
        if registration.in_graphs:
            registration.fence = self._communicator.fence()
        elif storage is not None and _storages.has_no_tensor(storage):
            fence = self._communicator.fence()
            if not wait_until(fence, CLOSING_PATIENCE):
                self._kept.append((storage, fence))
                return
            registration.fence = fence
        self.sweep()

    def _dropped(self, registration: Registration) -> None:
        """The block is reused once this returns, and NCCL must have forgotten it by then."""
        # A forked child releases nothing of its parent's.
        if self._pid != os.getpid() or registration not in self._live:
            return
        if registration.fence is None:
            registration.fence = self._communicator.fence()
            if self._communicator.address():
                wait_until(registration.fence, DROPPING_PATIENCE)
        self.sweep()

    def sweep(self) -> None:
        """Ends what nothing uses any more. If the registry is busy, its user sweeps afterwards."""
        if self._pid != os.getpid() or not self._lock.acquire(blocking=False):
            return
        try:
            self._note_released()
            # Of two windows at one address NCCL unlists the newer, whichever it is asked to end.
            staying: set[int] = set()
            for one in self._live[::-1]:
                unused = one.fence and not (one.in_graphs and one.in_graphs()) and one.fence()
                if unused and one.span.start not in staying and not self._abandoned:
                    self._live.remove(one)
                    self._communicator.deregister(one.handle)
                else:
                    staying.add(one.span.start)
        finally:
            self._lock.release()

    def _note_released(self) -> None:
        """Gives a fence to each registration whose storage we drop now, or that has a new block."""
        done = {id(storage): (storage, fence) for storage, fence in self._kept if fence()}
        self._kept = [entry for entry in self._kept if id(entry[0]) not in done]
        for one in self._live:
            storage = one.storage()
            if storage is None or one.fence:
                continue
            if id(storage) in done:
                one.fence = done[id(storage)][1]
            elif not 0 < one.span.stop - storage.data_ptr() <= storage.nbytes():
                one.fence = self._communicator.fence()


def _alike(ranks: list[dict[str, Any]], what: str) -> bool:
    return all(rank[what] == ranks[0][what] for rank in ranks)


def _obstacle(ranks: list[dict[str, Any]]) -> str | None:
    for rank, one in enumerate(ranks):
        if "obstacle" in one:
            return f"on rank {rank}, {one['obstacle']}"
    if not _alike(ranks, "layout"):
        return (
            "the ranks' buffers differ in size, or in their place in an extent. Allocate alike on "
            "every rank"
        )
    if not _alike(ranks, "started"):
        return "only some ranks have run a collective of the group on their buffer's device"
    if not _alike(ranks, "neighbours"):
        return (
            "the buffer shares its extent with an earlier window's on some ranks only. Allocate "
            "and drop the buffers alike on every rank"
        )
    return None
