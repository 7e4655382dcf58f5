"""The workspaces of cuBLAS and cuBLASLt. ``docs/cublas.md`` says how long each lives."""

import dataclasses
import threading
from typing import Any

import torch

from . import _native
from ._compat import _threads

__all__ = ["Workspace", "clear", "workspaces"]


@dataclasses.dataclass(frozen=True)
class Workspace:
    """``workspace["nbytes"]`` is ``workspace.nbytes``."""

    device: torch.device
    #: As ``torch.cuda.Stream.cuda_stream`` gives it.
    stream: int
    nbytes: int
    #: ``CUDAGraph.pool()`` of the graphs that need it, or None.
    graph: tuple[int, int] | None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def workspaces() -> list[Workspace]:
    """One record for each workspace that a thread or a graph has from us."""
    if torch.version.cuda is None:
        return []
    return [
        Workspace(torch.device("cuda", device), stream, nbytes, pool if any(pool) else None)
        for device, stream, nbytes, pool in _native.workspaces()
    ]


def clear() -> None:
    """Releases every workspace that no graph needs. Other threads may be multiplying meanwhile."""
    if torch.version.cuda is None:
        return
    # Another thread's workspace counts as free now. It is reused only once that thread has been
    # seen outside cuBLAS.
    awaiting = _native.clear_workspaces()
    if not awaiting:
        return
    outside = _threads.waiting_threads()
    for device in {device for _, _, device, is_autograd in awaiting if is_autograd}:
        outside |= _visit_autograd_thread(device)
    for entry, thread, _, _ in awaiting:
        if thread in outside:
            _native.confirm_workspace_unused(entry)


def _visit_autograd_thread(device: int) -> set[int]:
    """Runs a backward pass that launches nothing, and returns the thread that it ran on."""
    seen: set[int] = set()
    # Inside an op or a transform there may be no autograd. The workspace then stays unused.
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(True):
        leaf = torch.empty(0, device=torch.device("cuda", device), requires_grad=True)
        view = leaf.view(0)
        if view.grad_fn is not None and not _threads.may_be_in_transform():
            view.register_hook(lambda _: seen.add(threading.get_ident()))
            torch.autograd.grad(view, leaf, leaf.detach())
    return seen
