"""One level of PyTorch's pytree, which has no public way to take a single node apart."""

from typing import Any

import torch

from ._checks import check, expect


@check("pytree's table of nodes", "tickets can't carry pytree nodes")
def nodes() -> None:
    node = torch.utils._pytree.SUPPORTED_NODES[dict]
    children, context = node.flatten_fn({"key": 1})
    expect(node.unflatten_fn(children, context) == {"key": 1}, "a dict does not come back")
    expect(not torch.utils._pytree.is_constant_class(dict), "a dict is a constant")


def is_node(cls: type) -> bool:
    """False for a constant, whose context is only itself again."""
    if not nodes.passes():
        return False
    pytree = torch.utils._pytree
    return cls in pytree.SUPPORTED_NODES and not pytree.is_constant_class(cls)


def flatten_node(node: object) -> tuple[list[Any], Any]:
    children, context = torch.utils._pytree.SUPPORTED_NODES[type(node)].flatten_fn(node)
    return list(children), context


def unflatten_node(cls: type, children: list[Any], context: Any) -> Any:
    return torch.utils._pytree.SUPPORTED_NODES[cls].unflatten_fn(children, context)
