"""The allocator behind ``pin_memory``. ``docs/pinned.md`` says how it behaves."""

import operator

import torch

from . import _native

__all__ = ["empty_cache", "is_installed", "set_idle_limit", "stats"]

_COUNTS = (
    "allocated_bytes",
    "idle_bytes",
    "peak_allocated_bytes",
    "peak_reserved_bytes",
    "pending_bytes",
    "reserved_bytes",
)


def is_installed() -> bool:
    """Whether pinned tensors come from our heap. Never so with a CPU-only torch."""
    return torch.version.cuda is not None and _native.is_pinned_installed()


def stats() -> dict[str, int]:
    """Our pinned memory. All is 0 while the allocator is not installed.

    ``reserved_bytes`` is the sum of ``allocated_bytes``, which is in live tensors,
    ``pending_bytes``, which waits for a copy or is kept for a graph, and ``idle_bytes``.
    """
    return dict.fromkeys(_COUNTS, 0) if torch.version.cuda is None else _native.pinned_stats()


def empty_cache() -> None:
    """Gives idle pinned memory back to the system. If there is any, that waits for the GPU."""
    if torch.version.cuda is not None:
        _native.empty_pinned_cache()


def set_idle_limit(nbytes: int) -> None:
    """Replaces ``TORCH_IPCRC_PINNED_IDLE_MB``: idle memory above this goes back by itself."""
    if not 0 <= operator.index(nbytes) < 2**63:
        raise ValueError(f"{nbytes} is not an idle limit. Give a number of bytes, 0 or more.")
    if torch.version.cuda is not None:
        _native.set_pinned_idle_limit(operator.index(nbytes))
