"""Keeps Inductor from reordering or capturing our ops, and from recycling shared memory.

Inductor takes a buffer to be dead after its last use in the graph, and writes other results into
it. It has no public way to say otherwise, so this reaches into the places that decide it.
"""

import functools
import importlib.util
import sys
from typing import Any

import torch

from . import _effects
from ._checks import check, expect, expect_parameters, expect_uses, names_used_by

# An attribute that we set on the fake storages that our ops share or receive.
_SHARED = "_ipcrc_shared"
_ENTRY_MODULE = "torch._inductor.compile_fx"
_LOSS = "torch.ops.ipcrc runs only outside torch.compile"


@check("Inductor's entry module", _LOSS)
def entry_module() -> None:
    expect(importlib.util.find_spec(_ENTRY_MODULE), f"there is no {_ENTRY_MODULE}")


@check("Inductor's lowering", _LOSS)
def lowering_hooks() -> None:
    from torch._inductor import lowering
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import Scheduler

    expect_parameters(lowering.fallback_handler, "kernel add_to_fallback_set", more=True)
    expect_uses(lowering.with_effects, "lowerings effectful_ops")
    expect_uses(
        GraphLowering.__init__,
        "operations effectful_ops never_reuse_buffers disable_cudagraphs_reason",
    )
    expect_uses(Scheduler.compute_dependencies, _dependency_table())


@check("Inductor's reinplacing", _LOSS)
def reinplace_pass() -> None:
    from torch._inductor.fx_passes import reinplace

    expect_parameters(vars(reinplace)["get_node_storage"], "node")
    expect_uses(reinplace.reinplace_inplaceable_ops_core, "get_node_storage")


def is_in_use() -> bool:
    """Raises unless our ops can be traced. Inductor takes seconds to import, so wait for it."""
    _effects.ordered_effects.require()
    entry_module.require()
    return _ENTRY_MODULE in sys.modules


def prepare(shared: torch.Tensor | None = None) -> None:
    """For every fake kernel to call, with the fake tensor that its op shares or receives."""
    if shared is not None:
        setattr(shared.untyped_storage(), _SHARED, True)
    if is_in_use():
        lowering_hooks.require()
        reinplace_pass.require()
        _register_lowerings()
        _forbid_reinplacing()


@functools.cache
def _dependency_table() -> str:
    from torch._inductor.graph import GraphLowering

    # Torch 2.15 has only the second, whose entries order two operations and keep no buffer alive.
    strong, weak = "additional_star_deps", "additional_buffer_deps"
    return strong if strong in names_used_by(GraphLowering.__init__) else weak


def run_after(graph: Any, operation: str, buffers: list[str]) -> None:
    """Has the scheduler place an operation after those that make these buffers."""
    getattr(graph, _dependency_table())[operation].update(buffers)


@functools.cache
def _register_lowerings() -> None:
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    ops = torch.ops.ipcrc
    # From torch 2.15, Inductor orders the ops that have effects and never recycles their inputs.
    # Before, it files the order under a buffer's name, and looks it up under an operation's.
    of_effects = names_used_by(lowering.with_effects)
    keeps_order = "get_operation_name" in of_effects
    keeps_inputs = "never_reuse_but_free_buffers" in of_effects

    def lower(op: Any, *args: Any, **kwargs: Any) -> Any:
        graph, first = V.graph, len(V.graph.operations)
        result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        if not keeps_order:
            earlier = [buffer.get_name() for buffer in graph.effectful_ops.values()]
            for operation in graph.operations[first:]:
                run_after(graph, operation.get_operation_name(), earlier)
        # Inductor does not see the cudagraph_unsafe tag of an op that has effects.
        graph.disable_cudagraphs_reason = f"{op} acts on the host, so a replay would skip it"
        if op is ops.share.default and not keeps_inputs:
            graph.never_reuse_buffers.add(args[0].get_name())
        elif op is ops.receive.default:
            graph.never_reuse_buffers.add(result.get_name())
        return result

    for name in ("share", "receive", "ref_count", "collect", "clear_cublas_workspaces"):
        op = getattr(ops, name).default
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


@functools.cache
def _forbid_reinplacing() -> None:
    """Inductor makes a scatter work in place, unless its input has no known storage."""
    from torch._inductor.fx_passes import reinplace

    storage_of = reinplace.get_node_storage  # type: ignore[attr-defined]

    def storage_unless_shared(node: torch.fx.Node) -> int | None:
        storage = storage_of(node)
        shared = storage is not None and hasattr(node.meta["val"].untyped_storage(), _SHARED)
        return None if shared else storage

    reinplace.get_node_storage = storage_unless_shared  # type: ignore[attr-defined]
