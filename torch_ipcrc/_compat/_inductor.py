"""Keeps Inductor from reordering or capturing our ops, and from recycling shared memory.

Inductor takes a buffer to be dead after its last use in the graph, and writes other results into
it. It has no public way to say otherwise, so this reaches into the places that decide it.
"""

import functools
import sys
from typing import Any

import torch

_MARK = "_ipcrc_shared"


def is_in_use() -> bool:
    """Importing Inductor takes seconds, so wait until it is the one that is tracing us."""
    return "torch._inductor.compile_fx" in sys.modules


def prepare(shared: torch.Tensor | None = None) -> None:
    """For every fake kernel to call, with the fake tensor that its op shares or receives."""
    if shared is not None:
        setattr(shared.untyped_storage(), _MARK, True)
    if is_in_use():
        _register_lowerings()
        _forbid_reinplacing()


@functools.cache
def _register_lowerings() -> None:
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    ops = torch.ops.ipcrc

    def lower(op: Any, *args: Any, **kwargs: Any) -> Any:
        graph, first = V.graph, len(V.graph.operations)
        result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        # Inductor files this dependency under the buffer's name, and looks it up under the
        # operation's. So by itself it keeps ordered effects, but not their order.
        for earlier in graph.effectful_ops.values():
            for operation in graph.operations[first:]:
                graph.additional_star_deps[operation.get_operation_name()].add(earlier.get_name())
        # Nor does it see the cudagraph_unsafe tag of an op that has effects.
        graph.disable_cudagraphs_reason = f"{op} acts on the host, so a replay would skip it"
        if op is ops.share.default:
            graph.never_reuse_buffers.add(args[0].get_name())
        elif op is ops.receive.default:
            graph.never_reuse_buffers.add(result.get_name())
        return result

    for name in ("share", "receive", "ref_count", "collect", "clear_cublas_workspaces"):
        op = getattr(ops, name).default
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


@functools.cache
def _forbid_reinplacing() -> None:
    """That pass turns a scatter into an in-place one, unless its input has no known storage."""
    from torch._inductor.fx_passes import reinplace

    storage_of = reinplace.get_node_storage  # type: ignore[attr-defined]

    def storage_unless_shared(node: torch.fx.Node) -> int | None:
        storage = storage_of(node)
        shared = storage is not None and hasattr(node.meta["val"].untyped_storage(), _MARK)
        return None if shared else storage

    reinplace.get_node_storage = storage_unless_shared  # type: ignore[attr-defined]
