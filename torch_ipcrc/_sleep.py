"""Regions, and giving their memory back to the GPU for a while. See ``docs/sleep.md``."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from . import _native, cublas
from ._compat import _generators, _lazy_bits, _snapshots
from ._install import is_installed
from ._memory import Device, index_of
from ._sharing._structure import HOST_INDEX, device_at
from ._window import sweep_registrations

DEFAULT_TAG = "default"
LONGEST_TAG = 255
_MEMORIES = "mapped", "classic"
# Seconds between two tries of a wake.
_RETRY_STEP = 0.02

# The native regions by tag, `keep` and `memory`. Memory that was made with keep=True is kept,
# whatever a later entry into the same tag says.
_Key = tuple[str, bool, str]
_regions: dict[_Key, int] = {
    (DEFAULT_TAG, True, memory): _native.default_region(memory == "classic") for memory in _MEMORIES
}
# What the graphs of all regions share. It counts as "default", and sleeps only with them all.
_GENERATOR_STATE = _native.new_region("generator state", False)
_warned: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Region:
    """One region on one device. ``region["nbytes"]`` is ``region.nbytes``."""

    __module__ = "torch_ipcrc"

    tag: str
    device: torch.device
    #: Its tensors, received ones too, and its graphs' pools, awake or asleep.
    nbytes: int
    #: Whether it has been put to sleep, and not woken since.
    asleep: bool
    #: The host memory of its backup, which stays for the next sleep.
    backup_bytes: int
    #: The other processes that have tensors of it awake, and so keep those on the device.
    kept_awake_by: list[int]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def region(
    tag: str, keep: bool = True, memory: str = "mapped"
) -> contextlib.AbstractContextManager[None]:
    """What this thread allocates, captures or receives inside belongs to ``tag``.

    So does what its backward passes allocate. Regions nest, and everything outside them belongs to
    ``"default"``. With ``keep=False`` the contents are lost in sleep. With
    ``memory="classic"`` it is memory from ``cudaMalloc``: any library accepts it, and it stays
    awake.
    """
    _check_tag(tag)
    keep = _as_keep(keep)
    if memory not in _MEMORIES:
        raise ValueError(f'memory is "mapped" or "classic", and this is {memory!r}.')
    key = tag, keep, memory
    if key not in _regions:
        _generators.allocate_shared_state_inside(_generator_state_region)
        # The name is only for messages, in which any text must be printable.
        _regions.setdefault(key, _native.new_region(str.__repr__(tag)[1:-1], memory == "classic"))
    return _Inside(_regions[key])


class _Inside(contextlib.AbstractContextManager[None], contextlib.ContextDecorator):
    """One object may be entered many times, and by several threads."""

    def __init__(self, native: int) -> None:
        self._native = native

    def __enter__(self) -> None:
        _native.enter_region(self._native)

    def __exit__(self, *exception: object) -> None:
        _native.leave_region(self._native)

    def __call__(self, function: Any) -> Any:
        kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(is_kind(function) for is_kind in kinds):
            raise TypeError(
                "a region can't decorate a generator or a coroutine, whose body runs after the "
                "call. Put `with region(...):` inside it, around code that doesn't yield or await."
            )
        return super().__call__(function)


def _generator_state_region() -> _Inside:
    _native.wake([_GENERATOR_STATE], torch.cuda.current_device())
    return _Inside(_GENERATOR_STATE)


def sleep(*tags: str, keep: bool | None = None, device: Device = None) -> int:
    """Waits for the device, backs up what is kept, and gives the regions' memory to the driver.

    No tags means every region, and no device every GPU. ``keep`` overrides the regions' own.
    Returns the bytes that this process let go of. No kernel may use their tensors until ``wake()``.
    """
    keep = None if keep is None else _as_keep(keep)
    index, chosen = _index_or_all(device), _regions_of(tags)
    if index != HOST_INDEX and torch.cuda.is_initialized():
        _prepare_gpus(with_default=any(tag == DEFAULT_TAG for tag, _, _ in chosen))
    sweep_registrations()
    orders = [(native, own if keep is None else keep) for (_, own, _), native in chosen.items()]
    if not tags:
        # It is filled before each use.
        orders.append((_GENERATOR_STATE, False))
    released, left_awake, stuck = _native.sleep(orders, index)
    if left_awake:
        _warn_once(
            "awake",
            f"{_native.format_size(left_awake)} stays awake. It is classic memory, as with "
            "expandable_segments:False or a MemPool's own allocator, or lies beside a window's "
            "buffer, memory that NCCL has registered, or a cuBLAS workspace of PyTorch's. Keep "
            "those in a region of their own, or release them before sleep().",
        )
    if stuck:
        _warn_once(
            "stuck",
            f"{_native.format_size(stuck)} of shared memory stays awake, since a process has too "
            "few descriptors to keep it while asleep. Raise `ulimit -n` in all that share it.",
        )
    return released


def _prepare_gpus(with_default: bool) -> None:
    if not is_installed():
        _warn_once(
            "not installed",
            "another CUDA allocator is in charge, so only tensors from torch_ipcrc.empty() sleep. "
            "Import torch_ipcrc before the first CUDA call.",
        )
        return
    _snapshots.add_list("sleeping_segments", _sleeping_segments)
    # The native sleep reaches only this thread's workspaces, and refuses a capture by itself.
    if with_default and cublas.workspaces() and not torch.cuda.is_current_stream_capturing():
        cublas.clear()


def wake(*tags: str, device: Device = None, timeout: float | None = 0) -> None:
    """Brings the regions' memory back at the same addresses, with the contents that were kept.

    If the device has too little, it tries for ``timeout`` seconds, or for ever with None, and then
    raises ``torch.OutOfMemoryError``. Nothing is lost. The regions then stay asleep on that device
    and the later ones, and are awake on the earlier ones.
    """
    if timeout is None:
        timeout = math.inf
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout is a number of seconds, and this is {timeout!r}.")
    if not timeout >= 0:
        raise ValueError(f"timeout can't be negative or NaN, and this is {timeout!r}.")
    index, chosen = _index_or_all(device), [*_regions_of(tags).values(), _GENERATOR_STATE]
    deadline = time.monotonic() + timeout
    while True:
        try:
            return _native.wake(chosen, index)
        except torch.OutOfMemoryError:
            if (left := deadline - time.monotonic()) <= 0:
                raise
        time.sleep(min(left, _RETRY_STEP))


def regions() -> list[Region]:
    """One record for each tag and device that has memory or a backup."""
    rows = _native.regions()
    tags = _tags()
    parts: dict[tuple[int, str], list[tuple[int, bool, int, set[int]]]] = {}
    for native, index, nbytes, asleep, backup_bytes, pids in rows:
        parts.setdefault((index, tags[native]), []).append((nbytes, asleep, backup_bytes, pids))
    records = []
    for (index, tag), of_tag in sorted(parts.items()):
        sizes, states, backups, holders = zip(*of_tag, strict=True)
        pids_of_tag = sorted(set().union(*holders))
        records.append(
            Region(tag, device_at(index), sum(sizes), any(states), sum(backups), pids_of_tag)
        )
    return records


def backup_of(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor on a sleeping tensor's backup. What is written there is what wakes up."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"backup_of() takes a tensor, and got {type(tensor).__name__}.")
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(
            "backup_of() takes a dense tensor with memory of its own. Give it the parts of this "
            "one, such as DTensor.to_local() or values()."
        )
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.untyped_storage().nbytes() == 0:
        raise ValueError("this tensor's storage was resized to 0 bytes, so it has no backup.")
    storage = _native.backup_storage(tensor.untyped_storage())
    backup = torch.empty(0, dtype=tensor.dtype, device="cpu")
    backup.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if bits := _lazy_bits.of(tensor):
        _lazy_bits.setters.require()
        _lazy_bits.apply(backup, bits)
    return backup


def drop_backups() -> None:
    """Frees the backups of regions that are awake. They are otherwise kept for the next sleep."""
    _native.drop_backups()


def _check_tag(tag: object) -> None:
    if not isinstance(tag, str):
        raise TypeError(
            f"a region's tag is a string, and this is {tag!r}. Give several as separate arguments."
        )
    if not 0 < len(tag) <= LONGEST_TAG:
        raise ValueError(f"a tag has 1 to {LONGEST_TAG} characters, and this has {len(tag)}.")


def _as_keep(keep: object) -> bool:
    if keep not in (True, False):
        raise TypeError(f"keep is True or False, and this is {keep!r}.")
    return bool(keep)


def _regions_of(tags: tuple[str, ...]) -> dict[_Key, int]:
    everything = dict(_regions)
    known = sorted({tag for tag, _, _ in everything})
    for tag in tags:
        _check_tag(tag)
        if tag not in known:
            raise ValueError(
                f"there is no region {tag!r}. This process has {', '.join(map(repr, known))}. "
                f"Allocate inside `with torch_ipcrc.region({tag!r}):` first."
            )
    return {key: native for key, native in everything.items() if not tags or key[0] in tags}


def _tags() -> dict[int, str]:
    tags = {native: tag for (tag, _, _), native in dict(_regions).items()}
    return {**tags, _GENERATOR_STATE: DEFAULT_TAG}


def _index_or_all(device: Device) -> int | None:
    if device is None:
        return None
    index = index_of(device)
    if index != HOST_INDEX and not 0 <= index < (count := torch.cuda.device_count()):
        raise ValueError(f"there is no cuda:{index}: this process sees {count} GPU(s).")
    return index


def _sleeping_segments() -> Iterator[dict[str, Any]]:
    keys = ("device", "address", "total_size", "allocated_size", "stream", "segment_pool_id")
    for native, *values in _native.sleeping_segments():
        yield {"region": _tags()[native], **dict(zip(keys, values, strict=True))}


def _warn_once(subject: str, text: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"torch_ipcrc: {text}", RuntimeWarning, stacklevel=3)
