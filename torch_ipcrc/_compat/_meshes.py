"""A device mesh that describes another process's, and has no process groups."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh

from .._errors import IpcError
from ._checks import check, expect, expect_uses


@check("DeviceMesh's constructor", "tickets can't carry DTensors")
def meshes() -> None:
    if not dist.is_available():
        return
    ranks = [[4, 5], [6, 7]]
    mesh = DeviceMesh("cpu", ranks, _init_backend=False, _rank=6)
    expect(mesh.mesh.tolist() == ranks, "a mesh has other ranks")
    expect(tuple(mesh.get_coordinate() or ()) == (1, 0), "a mesh has another coordinate")
    expect_uses(DeviceMesh.get_group, "_dim_group_names")
    expect(isinstance(device_mesh._mesh_resources.mesh_stack, list), "mesh_stack is not a list")


def current_mesh(names: tuple[str, ...] | None) -> DeviceMesh | None:
    """That of the innermost ``with mesh:``, or its slice with these names if it has one."""
    meshes.require(IpcError)
    stack = device_mesh._mesh_resources.mesh_stack
    if not stack:
        return None
    own = stack[-1].mesh_dim_names or ()
    is_slice = names and names == tuple(name for name in own if name in names)
    return stack[-1][names] if names and is_slice else stack[-1]


class _NoGroups(list[Any]):
    """The names of a detached mesh's groups. Every collective starts by looking one up."""

    def __getitem__(self, _: object) -> NoReturn:
        raise IpcError(
            "this DTensor came in a ticket, and its mesh has no process groups, so it can't "
            "communicate. Use its to_local(), or receive it inside `with mesh:`, for a mesh of "
            "this process that has the sender's shape, names and coordinate."
        )


class DetachedMesh(DeviceMesh):
    """It stands where the sender does. Whatever would communicate raises."""

    def __init__(
        self,
        ranks: list[Any],
        device_type: str,
        names: tuple[str, ...] | None,
        coordinate: tuple[int, ...] | None,
    ) -> None:
        meshes.require(IpcError)
        self._arguments = ranks, device_type, names, coordinate
        self._key = repr(self._arguments)
        self._sender: Any = -1
        if coordinate is not None:
            self._sender = functools.reduce(list.__getitem__, coordinate, ranks)
        # A program may receive under a default device of "cuda" or "meta".
        with torch.device("cpu"):
            super().__init__(
                device_type, ranks, mesh_dim_names=names, _init_backend=False, _rank=self._sender
            )
        self._dim_group_names = _NoGroups()

    # DTensor caches the result of each op by its inputs' meshes. Were this equal to a mesh that has
    # groups, or to one at another coordinate, each would turn up in the other's results.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, DetachedMesh) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return DetachedMesh, self._arguments

    def __repr__(self) -> str:
        return f"Detached{super().__repr__()}"

    def __getitem__(self, names: str | tuple[str, ...]) -> DeviceMesh:
        names = (names,) if isinstance(names, str) else names
        own, coordinate = self.mesh_dim_names or (), self._coordinate()
        if names != tuple(name for name in own if name in names):
            raise KeyError(f"{names} are not among {own}, in that order.")
        index = tuple(slice(None) if name in names else coordinate[own.index(name)] for name in own)
        kept = tuple(coordinate[own.index(name)] for name in names)
        return DetachedMesh(self.mesh[index].tolist(), self.device_type, names, kept)

    def get_rank(self) -> int:
        return int(self._sender)

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        if mesh_dim is None and self.ndim > 1:
            raise RuntimeError(f"this mesh has {self.ndim} dimensions. Pass mesh_dim.")
        if isinstance(mesh_dim, str):
            mesh_dim = (self.mesh_dim_names or ()).index(mesh_dim)
        return self._coordinate()[mesh_dim or 0]

    def _coordinate(self) -> tuple[int, ...]:
        coordinate = self.get_coordinate()
        if coordinate is None:
            raise IpcError("the sender of this mesh was not one of its ranks.")
        return tuple(coordinate)
