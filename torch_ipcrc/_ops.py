"""``torch.ops.ipcrc``: sharing from inside ``torch.compile``.

Each op is declared to have ordered effects, so the compiler never drops, merges or reorders them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _memory, _sharing, cublas
from ._compat import _barriers, _effects, _inductor
from ._compat._patches import Patches
from ._sharing import _kernels
from ._window import _buffers


def _define_in(
    library: torch.library.Library,
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
) -> None:
    # The ops act on the host, so a CUDA graph's replay would skip them.
    name = library.define(schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    # No result has a gradient.
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ipcrc::{name}", fake, lib=library)
    _effects.declare_ordered(library, f"ipcrc::{name}")


def register(patches: Patches) -> None:
    define = functools.partial(_define_in, _effects.new_library(patches, "ipcrc"))
    define(
        "share(Tensor tensor, int readers=1, float? ttl=None) -> Tensor",
        _kernels.share,
        _kernels.fake_share,
    )
    define(
        "receive(Tensor ticket, SymInt[] size, ScalarType dtype, Device device, "
        f"SymInt[]? stride=None, float timeout={_sharing.PEER_TIMEOUT}) -> Tensor",
        _kernels.receive,
        _kernels.fake_receive,
    )
    define(
        "ref_count(Tensor tensor) -> Tensor",
        _kernels.ref_count,
        _kernels.fake_ref_count,
    )
    define("collect() -> ()", _memory.collect, _inductor.prepare)
    define("clear_cublas_workspaces() -> ()", cublas.clear, _inductor.prepare)
    define(
        "window_put(SymInt window, Tensor src, SymInt rank, SymInt offset=0) -> ()",
        _buffers.put,
        _barriers.prepare,
    )
    define("window_signal(SymInt window, SymInt rank) -> ()", _buffers.signal, _barriers.prepare)
    define(
        "window_wait_signal(SymInt window, SymInt rank) -> ()",
        _buffers.wait_signal,
        _barriers.prepare,
    )
