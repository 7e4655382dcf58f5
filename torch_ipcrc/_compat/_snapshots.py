"""More in the dict that ``torch.cuda.memory._snapshot()`` returns."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._checks import check, expect_uses


@check("the function behind memory snapshots", "snapshots don't list what is asleep")
def snapshot_function() -> None:
    expect_uses(torch.cuda.memory._snapshot, "_cuda_memorySnapshot")


@functools.cache
def add_list(key: str, entries: Callable[[], Iterable[Any]]) -> None:
    """From now on, each snapshot has these entries under ``key``."""
    if not snapshot_function.passes():
        return
    stock = torch._C._cuda_memorySnapshot

    def with_list(*arguments: Any) -> Any:
        return {**stock(*arguments), key: list(entries())}

    torch._C._cuda_memorySnapshot = with_list  # type: ignore[assignment]
