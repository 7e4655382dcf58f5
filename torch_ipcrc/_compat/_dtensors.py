"""The parts of a ``DTensor``. Its module is slow to import, so that waits until one turns up."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import IpcError
from ._checks import check, expect
from ._meshes import DetachedMesh

_MODULE = "torch.distributed.tensor"


@check("DTensor's spec and placements", "tickets can't carry DTensors")
def dtensors() -> None:
    if not dist.is_available():
        return
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    expect(hasattr(AsyncCollectiveTensor, "wait"), "AsyncCollectiveTensor has no wait")
    examples = {"dim": 1, "split_factor": 2, "reduce_op": "max", "norm_type": 3}
    for name, (cls, fields) in _placements().items():
        made = cls(**{field: examples[field] for field in fields})
        expect(all(getattr(made, f) == examples[f] for f in fields), f"{name} has other fields")
    local, mesh = torch.empty(0, device="cpu"), DetachedMesh([[0]], "cpu", None, (0, 0))
    shard, order = _placements()["shard"][0](0), ((0, (1, 0)),)
    tensor = _dtensor_on(local, mesh, (shard, shard), (0,), (1,), order)
    expect(tensor._local_tensor is local and tensor.device_mesh is mesh, "one has other parts")
    expect(_shard_order_of(tensor) == order, "one has another order of shards")


def is_dtensor_class(cls: type) -> bool:
    return cls is getattr(sys.modules.get(_MODULE), "DTensor", None)


@functools.cache
def _placements() -> dict[str, tuple[Any, tuple[str, ...]]]:
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor._ops._math_ops import _NormPartial
    from torch.distributed.tensor.placement_types import _StridedShard

    return {
        "shard": (Shard, ("dim",)),
        "replicate": (Replicate, ()),
        "partial": (Partial, ("reduce_op",)),
        "strided shard": (_StridedShard, ("dim", "split_factor")),
        "norm partial": (_NormPartial, ("norm_type",)),
    }


def placement_parts(obj: object) -> tuple[Any, ...] | None:
    """None unless it is a placement of PyTorch's own."""
    if type(obj).__module__.startswith(_MODULE):
        dtensors.require()
        for name, (cls, fields) in _placements().items():
            if type(obj) is cls:
                return name, *(getattr(obj, field) for field in fields)
    return None


def placement_from(name: str, *values: Any) -> Any:
    dtensors.require(IpcError)
    cls, fields = _placements()[name]
    return cls(**dict(zip(fields, values, strict=True)))


def local_of(tensor: Any) -> Any:
    """Unlike ``to_local()``, it runs no op, which a subclass inside may not have."""
    dtensors.require()
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    local = tensor._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def shard_order_of(tensor: Any) -> tuple[Any, ...] | None:
    """None if its strided shards give the order."""
    dtensors.require()
    return _shard_order_of(tensor)


def _shard_order_of(tensor: Any) -> tuple[Any, ...] | None:
    spec = tensor._spec
    return None if spec.use_strided_shard_as_shard_order else tuple(map(tuple, spec.shard_order))


def dtensor_on(*parts: Any) -> Any:
    """Unlike ``from_local()``, it never copies or replaces the shard, and keeps their order."""
    dtensors.require(IpcError)
    return _dtensor_on(*parts)


def _dtensor_on(
    local: Tensor,
    mesh: Any,
    placements: tuple[Any, ...],
    size: Sequence[int],
    stride: tuple[int, ...],
    order: tuple[Any, ...] | None,
) -> Any:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

    entries: Any = order and tuple(ShardOrderEntry(*entry) for entry in order)
    spec = DTensorSpec(
        mesh,
        placements,
        TensorMeta(torch.Size(size), stride, local.dtype),
        shard_order=entries,
        use_strided_shard_as_shard_order=order is None,
    )
    return DTensor(local, spec, requires_grad=local.requires_grad)  # type: ignore[call-arg,arg-type]
