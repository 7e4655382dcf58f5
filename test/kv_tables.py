"""Rows and tables for the tests of KVTensor."""

import pytest
import torch

from torch_ipcrc.kv import _layout

IMPORT = "from torch_ipcrc.kv import KVTensor; from kv_tables import *"


@pytest.fixture
def small_blocks(monkeypatch):
    """New tables get tiny blocks and stripes, so that a few rows cross many of each."""
    monkeypatch.setattr(_layout, "BLOCK_BYTES", 512)
    monkeypatch.setattr(_layout, "STRIPE_BYTES", 2048)


def noise(rows, width, dtype, seed=0):
    """Random bits, so NaNs too."""
    shape, high = (rows, width * dtype.itemsize), 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(high, shape, dtype=torch.uint8, generator=generator).view(dtype)


def same_bits(a, b):
    a_bits, b_bits = (x.contiguous().view(torch.uint8) for x in (a, b))
    return a.dtype == b.dtype and torch.equal(a_bits, b_bits)


def stamped(stamp, rows, width):
    """Rows that show which write they are from, and whether they are whole."""
    return torch.full((rows, width), stamp, dtype=torch.int32)


def stamps(rows):
    assert (rows == rows[:, :1]).all(), "a row is torn"
    return rows[:, 0]


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
