"""``torch.ops.ipcrc``: sharing from inside ``torch.compile``.

Each op is declared to have ordered effects, so the compiler never drops, merges or reorders them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.effects import EffectType

from . import _memory, _sharing, cublas
from ._compat import _barriers, _inductor
from ._sharing import _kernels
from ._window import _buffers

_library = torch.library.Library("ipcrc", "DEF")


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # A replay would skip them: they act on the host.
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    # No result has a gradient.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ipcrc::{name}", fake, lib=_library)
    _library._register_effectful_op(f"ipcrc::{name}", EffectType.ORDERED)


def register() -> None:
    _define(
        "share(Tensor tensor, int readers=1, float? ttl=None) -> Tensor",
        _kernels.share,
        _kernels.fake_share,
    )
    _define(
        "receive(Tensor ticket, SymInt[] size, ScalarType dtype, Device device, "
        f"SymInt[]? stride=None, float timeout={_sharing.PEER_TIMEOUT}) -> Tensor",
        _kernels.receive,
        _kernels.fake_receive,
    )
    _define(
        "ref_count(Tensor tensor) -> Tensor",
        _kernels.ref_count,
        _kernels.fake_ref_count,
    )
    _define("collect() -> ()", _memory.collect, _inductor.prepare)
    _define("clear_cublas_workspaces() -> ()", cublas.clear, _inductor.prepare)
    _define(
        "window_put(SymInt window, Tensor src, SymInt rank, SymInt offset=0) -> ()",
        _buffers.put,
        _barriers.prepare,
    )
    _define("window_signal(SymInt window, SymInt rank) -> ()", _buffers.signal, _barriers.prepare)
    _define(
        "window_wait_signal(SymInt window, SymInt rank) -> ()",
        _buffers.wait_signal,
        _barriers.prepare,
    )
