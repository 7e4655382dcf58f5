"""The seed and offset that a random generator keeps on the GPU for CUDA graphs.

Torch 2.11 has one pair for each generator. The first graph allocates it, every later capture fills
it, and so does each replay that draws random numbers. From 2.12 on each graph has its own.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from . import _versions


@functools.cache
def allocate_shared_state_inside(context: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on, the calls that may allocate such a pair run in ``context()``."""
    if torch.version.cuda is None or _versions.release() > (2, 11):
        return

    def inside(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            with context():
                return method(*arguments, **options)

        return wrapper

    for name in "capture_begin", "register_generator_state":
        setattr(torch.cuda.CUDAGraph, name, inside(getattr(torch.cuda.CUDAGraph, name)))
