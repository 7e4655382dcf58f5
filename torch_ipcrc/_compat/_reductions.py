"""``torch.multiprocessing.reductions``: the form of its messages, its functions and its cache.

PyTorch's ``reduce_tensor`` and ``rebuild_cuda_tensor`` stay the same objects, and only their code
is replaced. Programs import them by name before they import us, compare them, and pickle them, and
the pickling fails for a function that is no longer under its name.
"""

import gc
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from ._checks import check, expect, expect_attributes, expect_parameters, expect_uses
from ._patches import Patches

# Places among the arguments of rebuild_cuda_tensor. As in csrc/torch/compat/rebuild_arguments.h.
CLASS, DTYPE, DEVICE, HANDLE, REQUIRES_GRAD, LAZY_BITS, ITEMS = 0, 5, 6, 7, 10, 12, 15

# The two functions as they were, by name.
stock: dict[str, Callable[..., Any]] = {}
# The code below runs with PyTorch's globals, where this name is given a value.
_torch_ipcrc: Any = None


def reduce_tensor(tensor: torch.Tensor) -> Any:
    return _torch_ipcrc.reduce(tensor, plain_sizes=False)


def rebuild_cuda_tensor(
    tensor_cls: Any,
    tensor_size: Any,
    tensor_stride: Any,
    tensor_offset: Any,
    storage_cls: Any,
    dtype: Any,
    storage_device: Any,
    storage_handle: Any,
    storage_size_bytes: Any,
    storage_offset_bytes: Any,
    requires_grad: Any,
    ref_counter_handle: Any,
    ref_counter_offset: Any,
    event_handle: Any,
    event_sync_required: Any,
) -> Any:
    return _torch_ipcrc.rebuild(
        tensor_cls,
        tensor_size,
        tensor_stride,
        tensor_offset,
        storage_cls,
        dtype,
        storage_device,
        storage_handle,
        storage_size_bytes,
        storage_offset_bytes,
        requires_grad,
        ref_counter_handle,
        ref_counter_offset,
        event_handle,
        event_sync_required,
    )


def _pytorchs_own(name: str) -> Any:
    """The function that PyTorch defined, even if a framework has put another in its place."""
    namespace = vars(reductions)

    def is_it(candidate: object) -> bool:
        return (
            type(candidate) is types.FunctionType
            and candidate.__globals__ is namespace
            and candidate.__code__.co_name == name
        )

    if is_it(namespace[name]):
        return namespace[name]
    found = next(filter(is_it, gc.get_referrers(namespace)), None)
    if found is None and gc.get_freeze_count() > 0:
        # get_referrers() skips what gc.freeze() has frozen, and unfreezing can't be undone.
        found = next(filter(is_it, _reachable_from(namespace, ForkingPickler, sys.modules)), None)
    return found


def _reachable_from(*roots: object) -> Iterator[object]:
    """The nearest first, so a search for what a wrapper holds ends early."""
    seen: dict[int, object] = {}
    level = list(roots)
    while level:
        fresh = {id(one): one for one in filter(gc.is_tracked, level) if id(one) not in seen}
        yield from fresh.values()
        seen.update(fresh)
        level = gc.get_referents(*fresh.values())


def _defined(name: str) -> Any:
    expect_attributes(reductions, name)
    return _pytorchs_own(name) or getattr(reductions, name)


@check(
    "rebuild_cuda_tensor's arguments", "queues and pipes could not send this allocator's tensors"
)
def wire_form() -> None:
    ours = rebuild_cuda_tensor.__code__
    expect_parameters(_defined(ours.co_name), " ".join(ours.co_varnames))
    expect_attributes(reductions, "reduce_tensor reduce_storage")


@check(
    "reduce_tensor's code",
    "stock calls send more slowly, and lose a lazy conjugation or negation as on stock",
)
def replaceable_code() -> None:
    expect_parameters(_defined("reduce_tensor"), "tensor")
    for name in "reduce_tensor", "rebuild_cuda_tensor":
        if (theirs := _pytorchs_own(name)) is not None:
            expect(theirs.__closure__ is None, f"{name} is a closure")
    # The compiled reducer reads it.
    expect_attributes(torch.Tensor, "_backward_hooks")


@check("ForkingPickler's table of reducers", "stock calls send more slowly")
def reducer_table() -> None:
    expect(torch.Tensor in _registered(), "it has no entry for Tensor")


def _registered() -> dict[type, Any]:
    return ForkingPickler._extra_reducers  # type: ignore[attr-defined,no-any-return]


def replace_tensor_functions(patches: Patches, ours: types.ModuleType) -> None:
    """``ours`` has ``reduce(tensor, plain_sizes=True)`` and ``rebuild(*arguments)``."""
    stock.update(
        reduce_tensor=reductions.reduce_tensor, rebuild_cuda_tensor=reductions.rebuild_cuda_tensor
    )
    if not replaceable_code.passes():
        return
    patches.set(reductions, "_torch_ipcrc", ours)
    for replacement in reduce_tensor, rebuild_cuda_tensor:
        name = replacement.__name__
        if (theirs := _pytorchs_own(name)) is not None:
            stock[name] = types.FunctionType(theirs.__code__, vars(reductions), name)
            patches.callback(setattr, theirs, "__code__", theirs.__code__)
            theirs.__code__ = replacement.__code__
    if reducer_table.passes():
        for kind in torch.Tensor, torch.nn.Parameter:
            # Unless a framework has registered a reducer of its own.
            if getattr(_registered().get(kind), "__code__", None) is reduce_tensor.__code__:
                patches.callback(ForkingPickler.register, kind, _registered()[kind])
                ForkingPickler.register(kind, ours.reduce)


def replace_storage_reducer(patches: Patches, ours: Callable[[Any], Any]) -> None:
    patches.callback(ForkingPickler.register, torch.UntypedStorage, reductions.reduce_storage)
    ForkingPickler.register(torch.UntypedStorage, ours)
    # init_reductions() looks here when a framework calls it again.
    patches.set(reductions, "reduce_storage", ours)


@check(
    "the cache of received storages",
    "a framework's own rebuild function may get a received storage that was resized since",
)
def storage_cache() -> None:
    expect_uses(reductions.storage_from_cache, "shared_cache get")
    expect(hasattr(reductions.shared_cache, "__dict__"), "its get() can't be replaced")


def bypass_storage_cache(patches: Patches, is_ours: Callable[[object], bool]) -> None:
    """That cache would hand out a storage that has been resized since. We keep one of our own."""
    if not storage_cache.passes():
        return
    stock_get = reductions.shared_cache.get

    def get(key: Any) -> Any:
        # The handle is first in the key until torch 2.15, and then follows the device.
        return None if isinstance(key, tuple) and any(map(is_ours, key)) else stock_get(key)

    patches.set(reductions.shared_cache, "get", get)
