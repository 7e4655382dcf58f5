"""A ``DTensor`` travels as the sender's shard, its placements and a description of its mesh."""

import os
import weakref
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from .._compat import _dtensors, _meshes
from ._instances import flags_of, with_flags, without_graph
from ._places import Attribute

# Tells this process from one with the same pid in another container.
_PROCESS = os.urandom(8)
_SENT_MESHES: weakref.WeakValueDictionary[tuple[bytes, int, int], DeviceMesh]
_SENT_MESHES = weakref.WeakValueDictionary()


def take_apart(obj: Any) -> tuple[Any, ...] | None:
    """None for anything but a DTensor, a mesh or a placement."""
    if _dtensors.is_dtensor_class(type(obj)):
        parts = {
            Attribute("to_local()"): without_graph(_dtensors.local_of(obj)),
            Attribute("device_mesh"): obj.device_mesh,
            Attribute("placements"): obj.placements,
        }
        geometry = tuple(obj.shape), obj.stride(), _dtensors.shard_order_of(obj)
        return parts, geometry, *flags_of(obj), "dtensor"
    if isinstance(obj, DeviceMesh):
        # With the pid, since a forked child can't use its parent's groups.
        key = _PROCESS, os.getpid(), id(obj)
        _SENT_MESHES[key] = obj
        return key, obj.mesh.tolist(), *_position_of(obj), "mesh"
    placement = _dtensors.placement_parts(obj)
    return placement and (*placement, "placement")


def _position_of(mesh: DeviceMesh) -> tuple[Any, ...]:
    coordinate = mesh.get_coordinate()
    return mesh.device_type, mesh.mesh_dim_names, coordinate and tuple(coordinate)


def _mesh_from(key: Any, ranks: list[Any], *position: Any) -> DeviceMesh:
    detached = _meshes.DetachedMesh(ranks, *position)
    for mesh in _meshes.current_mesh(detached.mesh_dim_names), _SENT_MESHES.get(key):
        if mesh is not None and mesh.shape == detached.shape and _position_of(mesh) == position:
            return mesh
    return detached


def _dtensor_from(parts: dict[str, Any], geometry: tuple[Any, ...], *flags: bool) -> Any:
    return with_flags(_dtensors.dtensor_on(*parts.values(), *geometry), *flags)


BUILDERS: dict[str, Any] = {
    "dtensor": _dtensor_from,
    "mesh": _mesh_from,
    "placement": _dtensors.placement_from,
}
