"""The methods of ``UntypedStorage`` through which PyTorch sends a CUDA storage."""

import dis
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import TypedStorage, UntypedStorage
from torch.multiprocessing import reductions

from ._checks import check, expect, expect_attributes, expect_uses
from ._patches import Patches

# The length of the tuple that ``share`` returns, and that ``open`` takes as its arguments.
ITEMS = 8


class Methods(NamedTuple):
    share: Callable[[UntypedStorage], tuple[Any, ...]]
    open: Callable[..., UntypedStorage]
    release: Callable[[bytes, int], None]
    is_shared: Callable[[UntypedStorage], bool]
    share_memory: Callable[..., UntypedStorage]


_NAMES = "_share_cuda_ _new_shared_cuda _release_ipc_counter_cuda is_shared share_memory_"


@check("UntypedStorage's IPC methods", "queues and pipes could not send this allocator's tensors")
def ipc_methods() -> None:
    expect_attributes(UntypedStorage, _NAMES)
    expect_uses(TypedStorage._release_ipc_counter, "UntypedStorage _release_ipc_counter_cuda")
    unpack = bytes([dis.opmap["UNPACK_SEQUENCE"], ITEMS])
    for function in filter(inspect.isfunction, list(vars(reductions).values())):
        if "_share_cuda_" in function.__code__.co_names:
            expect(
                unpack in function.__code__.co_code,
                f"{function.__name__} does not take {ITEMS} items from _share_cuda_()",
            )


def current_methods() -> Methods:
    return Methods(*(getattr(UntypedStorage, name) for name in _NAMES.split()))


def shadow_methods(patches: Patches, ours: Methods) -> None:
    static = ours._replace(open=staticmethod(ours.open), release=staticmethod(ours.release))
    for name, method in zip(_NAMES.split(), static, strict=True):
        patches.set(UntypedStorage, name, method)


@check("a storage's use count", "closing a window may wait for its stream")
def use_count() -> None:
    storage = UntypedStorage(0, device="cpu")
    alone = torch._C._storage_Use_Count(storage._cdata)
    tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    used = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    expect((alone, used) == (1, 2), f"it is {alone} with no tensor, and {used} with one")


def has_no_tensor(storage: UntypedStorage) -> bool:
    """False if that can't be known."""
    return use_count.passes() and torch._C._storage_Use_Count(storage._cdata) == 1
