"""Runs code when PyTorch starts CUDA, before the first tensor is allocated."""

from collections.abc import Callable

import torch

from ._checks import check, expect_parameters


@check("the calls that wait for CUDA's start", "torch_memory_saver's variables are read at import")
def deferred_calls() -> None:
    expect_parameters(torch.cuda._lazy_call, "callable")


def when_cuda_starts(action: Callable[[], None]) -> None:
    """At once, if it has started."""
    if deferred_calls.passes():
        torch.cuda._lazy_call(action)  # type: ignore[no-untyped-call]
    else:
        action()
