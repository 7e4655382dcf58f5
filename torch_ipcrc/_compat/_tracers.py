"""Whether a tracer is recording what this thread does with real tensors."""

import sys

import torch

from ._checks import check, expect_uses


@check("make_fx's mode", "make_fx records a KVTensor's look-up as torch.empty")
def proxy_mode() -> None:
    from torch.fx.experimental import proxy_tensor

    expect_uses(proxy_tensor.ProxyTorchDispatchMode.__init__, "pre_dispatch")
    expect_uses(proxy_tensor.get_proxy_mode, "PROXY")


def is_tracing() -> bool:
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return True
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    mode = proxies and proxy_mode.passes() and proxies.get_proxy_mode()
    # The mode of torch.export may be another thread's. In its own, the tensors are fake.
    return bool(mode and not mode.pre_dispatch)
