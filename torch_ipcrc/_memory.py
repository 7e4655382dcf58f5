"""Making shareable tensors, and seeing where memory is."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from . import _native
from ._sharing import PEER_TIMEOUT
from ._sharing._structure import HOST_INDEX, device_at
from ._window import sweep_registrations

Device = torch.device | str | int | None


@dataclasses.dataclass(frozen=True)
class SharedBlock:
    """A block that is shared from this process. ``block["pids"]`` is ``block.pids``."""

    __module__ = "torch_ipcrc"

    nbytes: int
    device: torch.device
    #: The processes that have it open.
    pids: list[int]
    #: Reads of its messages that have not been made.
    unopened: int
    #: Whether this process has dropped it, so that only the above keep it alive.
    in_limbo: bool
    #: Seconds since it was first shared.
    age_s: float

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: Device = None
) -> torch.Tensor:
    """An uninitialised tensor in shareable memory, whether or not the allocator is installed.

    ``device`` is ``"cuda"`` or ``"cpu"``. The defaults are those of ``torch.empty``. On a GPU it
    is placed so that NCCL can register it: at a multiple of 4096 bytes, and in one extent.
    """
    lengths: Any = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = [operator.index(length) for length in lengths]
    if any(length < 0 for length in shape):
        raise ValueError(f"a size can't be negative, and this is {tuple(shape)}.")
    index = index_of(torch.get_default_device() if device is None else device)
    tensor = torch.empty(0, dtype=dtype, device=device_at(index))
    nbytes = math.prod(shape) * tensor.element_size()
    if nbytes >= 2**63:
        raise ValueError(f"a tensor of size {tuple(shape)} has more bytes than can be addressed.")
    return tensor.set_(_native.new_storage(nbytes, index), 0, shape, ())


def ref_count(tensor: torch.Tensor) -> int:
    """The processes that have the tensor's block, its owner included, plus the reads not yet made.

    It is 1 for a tensor that was never shared. Only the owner knows of all holders: once it has
    ended, the count is of this process and its own messages. A sparse or nested tensor has several
    blocks, and gives the highest count.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"ref_count() takes a tensor, and got {type(tensor).__name__}.")
    storages = _native.storages_in(tensor.detach())
    return max((_native.ref_count(storage, PEER_TIMEOUT) for storage in storages), default=1)


def holders() -> list[SharedBlock]:
    """One record for each block that has been shared from this process and is not free yet."""
    return [SharedBlock(row[0], device_at(row[1]), *row[2:]) for row in _native.shared_blocks()]


def stats(device: Device = None) -> dict[str, int]:
    """This process's memory on one device: by default the current GPU, or the host without one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return _native.stats(index_of(device))


def collect() -> None:
    """Takes back now what holders have released. That also happens by itself."""
    sweep_registrations()
    _native.collect()


def empty_cache() -> None:
    """Gives free extents and idle imports back to the driver, for the host and for every GPU."""
    sweep_registrations()
    _native.empty_cache()


def index_of(device: torch.device | str | int) -> int:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return HOST_INDEX
    if device.type != "cuda":
        raise ValueError(f'torch_ipcrc has no memory on {device}. Use "cuda" or "cpu".')
    if not torch.cuda.is_available():
        raise RuntimeError(
            f'torch {torch.__version__} sees no CUDA GPU in this process. Use "cpu", or check the '
            "driver and CUDA_VISIBLE_DEVICES."
        )
    return torch.cuda.current_device() if device.index is None else device.index
