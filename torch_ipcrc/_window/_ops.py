"""The windows' ops, and what keeps a compiler from moving anything across them.

A peer reads and writes the buffer between a signal and a wait, which no schema can say. Declaring
it mutated would have the compiler work on a copy, and write that back over the peer's data. So the
ops have ordered effects, and for Inductor each is a barrier to all else.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import _buffers

_SCHEMAS = {
    "window_put(SymInt window, Tensor src, SymInt rank, SymInt offset=0) -> ()": _buffers.put,
    "window_signal(SymInt window, SymInt rank) -> ()": _buffers.signal,
    "window_wait_signal(SymInt window, SymInt rank) -> ()": _buffers.wait_signal,
}


def register_ops(define: Callable[..., None]) -> None:
    for schema, kernel in _SCHEMAS.items():
        define(schema, kernel, _fake)


def _fake(*_: Any, **__: Any) -> None:
    # Importing Inductor takes seconds, so wait until it is the one that is tracing us.
    if "torch._inductor.compile_fx" in sys.modules:
        _register_lowerings()
        _forbid_reordering()


def _overloads() -> list[Any]:
    return [getattr(torch.ops.ipcrc, schema.partition("(")[0]).default for schema in _SCHEMAS]


@functools.cache
def _register_lowerings() -> None:
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(op: Any, *args: Any, **kwargs: Any) -> Any:
        graph: Any = V.graph
        # Inductor computes a value where it is used. What reads an input must be computed now.
        for name in graph.graph_inputs:
            for reader in graph.name_to_users.get(name, ()):
                reader.realize()
        args = tuple(
            ir.ExternKernel.require_contiguous(a) if isinstance(a, ir.IRNode) else a for a in args
        )
        earlier = [buffer.get_name() for one in graph.operations for buffer in one.get_outputs()]
        result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        barrier = graph.operations[-1]
        graph.additional_star_deps[barrier.get_operation_name()].update(earlier)
        _order_all_after(graph, barrier.get_name())
        graph.disable_cudagraphs_reason = f"{op} may act on the host, so a replay could skip it"
        return result

    for op in _overloads():
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


def _order_all_after(graph: Any, barrier: str) -> None:
    def register_operation(operation: Any) -> Any:
        name = type(graph).register_operation(graph, operation)
        graph.additional_star_deps[name].add(barrier)
        return name

    graph.register_operation = register_operation


@functools.cache
def _forbid_reordering() -> None:
    """That pass moves each node down to its first user."""
    from torch._inductor.fx_passes import post_grad

    reorder, ours = post_grad.reorder_for_locality, _overloads()

    def reorder_unless_ours(graph: torch.fx.Graph) -> None:
        if not any(
            part is op for node in graph.nodes for part in (node.target, *node.args) for op in ours
        ):
            reorder(graph)

    post_grad.reorder_for_locality = reorder_unless_ours
