"""KVTensor: an embedding table on disk. docs/kv_tensor.md gives its promises and stored format.

Locks are taken in this order: the registry of stores, a range of rows, a shard. A thread that has a
shard never waits for another.
"""

from ._tensor import KVTensor

__all__ = ["KVTensor"]
