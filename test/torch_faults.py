"""Markers for tests that a fault of one version of PyTorch keeps from passing."""

import pytest
import torch

# It ends the route of a failed capture as if all were well, so nothing tells the two apart.
needs_failed_captures_released = pytest.mark.skipif(
    torch.__version__.startswith("2.13."),
    reason="torch 2.13 never releases the pool of a failed capture, on its own allocator either",
)
