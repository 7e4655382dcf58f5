"""A process group's NCCL back end and communicator."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from ._checks import check, expect, expect_attributes


@check("ProcessGroup's back ends", "NCCL is not offered a window's buffer")
def back_ends() -> None:
    if not dist.is_available():
        return
    expect_attributes(dist.ProcessGroup, "_get_backend _device_types")
    expect(isinstance(dist.distributed_c10d._world.pg_map, dict), "_world.pg_map is not a dict")
    if dist.is_nccl_available():
        nccl = vars(dist)["ProcessGroupNCCL"]
        expect(_has_communicator(nccl), "ProcessGroupNCCL does not give its communicator")
        expect_attributes(nccl, "options")
        expect_attributes(nccl.NCCLConfig, "blocking")


def _has_communicator(backend: object) -> bool:
    # The first is public, from torch 2.15.
    return hasattr(backend, "comm_ptr") or hasattr(backend, "_comm_ptr")


def nccl_backend(group: "dist.ProcessGroup") -> Any:
    """None if the group has none, or if its communicator can't be reached."""
    if back_ends.passes():
        with contextlib.suppress(RuntimeError):
            backend = group._get_backend(torch.device("cuda"))
            # Asked of the class, since reading the property of an unstarted group may raise.
            return backend if _has_communicator(type(backend)) else None
    return None


def is_alive(group: "dist.ProcessGroup") -> bool:
    return back_ends.passes() and group in dist.distributed_c10d._world.pg_map


def communicator_address(group: "dist.ProcessGroup") -> int:
    """For a live group with an NCCL back end, on the current device. 0 until it has started."""
    backend = nccl_backend(group)
    with contextlib.suppress(RuntimeError):
        return int(backend.comm_ptr if hasattr(type(backend), "comm_ptr") else backend._comm_ptr())
    return 0


def configured_blocking(group: "dist.ProcessGroup") -> int:
    """``blocking`` of the ``ncclConfig_t`` of a group with an NCCL back end."""
    return int(nccl_backend(group).options.config.blocking)


def has_only_nccl(group: "dist.ProcessGroup") -> bool:
    return nccl_backend(group) is not None and torch.device("cpu") not in group._device_types


def is_never_destroyed(stream: torch.cuda.Stream) -> bool:
    """PyTorch's own streams have the id 0 or an odd one. An external one's id is its address."""
    return stream.stream_id == 0 or stream.stream_id % 2 == 1
