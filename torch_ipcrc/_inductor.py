"""Keeps Inductor from recycling memory that another process can see.

Inductor takes a buffer to be dead after its last use in the graph, and writes other results into
it. It has no public way to say otherwise, so this reaches into the two places that decide it.
"""

import functools
import sys
from typing import Any

import torch

_MARK = "_ipcrc_shared"


def protect(fake: torch.Tensor) -> None:
    """For a fake kernel to call with each tensor that its op shares or receives."""
    setattr(fake.untyped_storage(), _MARK, True)
    # Importing Inductor takes seconds, so wait until it is the one that is tracing us.
    if "torch._inductor.compile_fx" in sys.modules:
        _forbid_buffer_reuse()
        _forbid_reinplacing()


@functools.cache
def _forbid_buffer_reuse() -> None:
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def register(op: Any, shared_buffer: Any) -> None:
        call = lowering.fallback_handler(op, add_to_fallback_set=False)

        def lower(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            V.graph.never_reuse_buffers.add(shared_buffer(args, result).get_name())
            return result

        lowering.register_lowering(op, type_promotion_kind=None)(lower)

    register(torch.ops.ipcrc.share.default, lambda args, result: args[0])
    register(torch.ops.ipcrc.receive.default, lambda args, result: result)


@functools.cache
def _forbid_reinplacing() -> None:
    """That pass turns a scatter into an in-place one, unless its input has no known storage."""
    from torch._inductor.fx_passes import reinplace

    storage_of = reinplace.get_node_storage

    def storage_unless_shared(node: torch.fx.Node) -> int | None:
        storage = storage_of(node)
        shared = storage is not None and hasattr(node.meta["val"].untyped_storage(), _MARK)
        return None if shared else storage

    reinplace.get_node_storage = storage_unless_shared
