"""Keeps a compiler from moving anything across the windows' ops.

A peer reads and writes the buffer between a signal and a wait, which no schema can say. Declaring
it mutated would have the compiler work on a copy, and write that back over the peer's data. So the
ops have ordered effects, and for Inductor each is a barrier to all else.
"""

import functools
from typing import Any

import torch

from . import _inductor
from ._checks import check, expect_attributes, expect_parameters, expect_uses


@check("Inductor's scheduling", "a window's ops run only outside torch.compile")
def scheduling() -> None:
    from torch._inductor import ir
    from torch._inductor.fx_passes import post_grad
    from torch._inductor.graph import GraphLowering

    expect_uses(GraphLowering.__init__, "graph_inputs name_to_users")
    expect_parameters(GraphLowering.register_operation, "self op")
    expect_attributes(ir.ExternKernel, "require_contiguous get_outputs get_operation_name")
    expect_parameters(post_grad.reorder_for_locality, "graph")
    expect_uses(post_grad.post_grad_passes, "reorder_for_locality")


def prepare(*_: Any, **__: Any) -> None:
    """The fake kernel of each of the windows' ops."""
    if _inductor.is_in_use():
        _inductor.lowering_hooks.require()
        scheduling.require()
        _register_lowerings()
        _forbid_reordering()


def _overloads() -> list[Any]:
    ops = torch.ops.ipcrc
    return [ops.window_put.default, ops.window_signal.default, ops.window_wait_signal.default]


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
        _inductor.run_after(graph, barrier.get_operation_name(), earlier)
        _order_all_after(graph, barrier.get_name())
        graph.disable_cudagraphs_reason = f"{op} may act on the host, so a replay could skip it"
        return result

    for op in _overloads():
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


def _order_all_after(graph: Any, barrier: str) -> None:
    def register_operation(operation: Any) -> Any:
        name = type(graph).register_operation(graph, operation)
        _inductor.run_after(graph, name, [barrier])
        return name

    graph.register_operation = register_operation


@functools.cache
def _forbid_reordering() -> None:
    """The pass ``reorder_for_locality`` moves each node down to its first user."""
    from torch._inductor.fx_passes import post_grad

    reorder, ours = post_grad.reorder_for_locality, _overloads()

    def reorder_unless_ours(graph: torch.fx.Graph) -> None:
        if not any(
            part is op for node in graph.nodes for part in (node.target, *node.args) for op in ours
        ):
            reorder(graph)

    post_grad.reorder_for_locality = reorder_unless_ours
