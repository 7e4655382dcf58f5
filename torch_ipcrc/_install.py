"""Making our heap PyTorch's CUDA allocator."""

import functools
import os
import sys
import warnings
from typing import Any

import torch

from . import _graph_registration, _native, integrations
from ._compat import _versions
from ._saver_import import watch_for_memory_saver
from ._settings import settings


class _Allocator(torch.cuda.memory.CUDAPluggableAllocator):
    def __init__(self) -> None:
        # The base class would build an allocator from two C functions in a shared library.
        self._allocator = _native.allocator()

    def allocator(self) -> Any:
        return self._allocator


def allocator() -> torch.cuda.memory.CUDAPluggableAllocator:
    """The allocator, for ``torch.cuda.memory.change_current_allocator``."""
    if torch.version.cuda is None:
        raise RuntimeError(
            f"torch {torch.__version__} is built without CUDA, so it takes no CUDA allocator. "
            "Install a CUDA build; CPU tensors can be shared as it is."
        )
    made = _Allocator()
    _graph_registration.make_safe(os.environ, settings().fixed_segments)
    integrations.watch_for_vllm()
    return made


def is_installed() -> bool:
    """Whether PyTorch's CUDA tensors come from our heap. Never so with a CPU-only torch."""
    return torch.version.cuda is not None and _native.is_installed()


def install() -> None:
    """Installs the allocator, as the import does unless ``TORCH_IPCRC_AUTO_INSTALL=0``.

    The cuBLAS workspaces and the pinned allocator come with it, unless their settings say no.
    It does nothing with a CPU-only torch, and only warns if it comes too late.
    """
    if torch.version.cuda is None or is_installed():
        return
    if _native.can_install():
        torch.cuda.memory.change_current_allocator(allocator())
        _native.install_companions()
        if settings().memory_saver:
            watch_for_memory_saver()
    else:
        # The other ranks may have been in time, and all must have the same setting.
        _graph_registration.make_safe(os.environ, settings().fixed_segments)
        _warn_too_late()


def at_import() -> None:
    entry = sys.modules.get("_torch_ipcrc_entry")
    if settings().auto_install and not (entry and entry.met_a_handle):
        if obstacle := _native.install_obstacle():
            raise ImportError(
                f"torch_ipcrc can't install its allocator on torch {torch.__version__} "
                f"({obstacle}). {_versions.CURE} To import it without the allocator, set "
                "TORCH_IPCRC_AUTO_INSTALL=0."
            )
        install()


@functools.cache
def _warn_too_late() -> None:
    warnings.warn(
        "torch_ipcrc is not installed, because another CUDA allocator is already in use. This "
        "process can receive tensors, but its own are sent by stock PyTorch. Import torch_ipcrc "
        "before the first CUDA call.",
        RuntimeWarning,
        stacklevel=3,
    )
