"""KVTensor: an embedding table on disk. docs/kv_tensor.md gives its promises and stored format.

This package checks arguments, keeps the folder and serves checkpoints. Rows are read, written and
locked by ``csrc/kv/``.
"""

from ._packed import packed_rows as packed_rows
from ._tensor import KVTensor

__all__ = ["KVTensor"]
