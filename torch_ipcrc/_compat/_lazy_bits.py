"""A tensor's lazy conjugation and negation, which PyTorch's reducer leaves out of its message."""

import threading
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch.multiprocessing import reductions

from ._checks import check, expect_attributes, expect_parameters

# As in csrc/ipc/wire/ticket.h.
_CONJUGATE, _NEGATIVE = 4, 8


@check(
    "the functions that set lazy bits",
    "a tensor that PyTorch's code rebuilds loses its lazy conjugation or negation, as on stock",
)
def setters() -> None:
    expect_attributes(torch._C, "_set_conj _set_neg")
    expect_parameters(reductions.rebuild_tensor, "cls storage metadata")
    geometry, hooks = "storage storage_offset size stride", "requires_grad backward_hooks"
    expect_parameters(torch._utils._rebuild_tensor, geometry)
    expect_parameters(torch._utils._rebuild_tensor_v2, f"{geometry} {hooks} metadata", more=True)
    expect_parameters(torch._utils._rebuild_parameter, f"data {hooks}", more=True)


def of(tensor: torch.Tensor) -> int:
    return _CONJUGATE * tensor.is_conj() | _NEGATIVE * tensor.is_neg()


def apply(tensor: torch.Tensor, bits: int) -> None:
    if setters.passes():
        torch._C._set_conj(tensor, bool(bits & _CONJUGATE))
        torch._C._set_neg(tensor, bool(bits & _NEGATIVE))


def add_to_cpu_message(function: Any, arguments: tuple[Any, ...], bits: int) -> Any:
    """The new message names the functions of ``torch.save``, which every receiver has."""
    if not setters.passes() or function is not reductions.rebuild_tensor:
        return function, arguments
    kind, storage, (*geometry, requires_grad) = arguments
    metadata = {
        name: True for name, bit in (("conj", _CONJUGATE), ("neg", _NEGATIVE)) if bits & bit
    }
    hooks: OrderedDict[int, Any] = OrderedDict()
    plain = storage, *geometry, requires_grad, hooks, metadata
    if kind is not torch.nn.Parameter:
        return torch._utils._rebuild_tensor_v2, plain
    data = torch._utils._rebuild_tensor_v2(*plain).detach()
    return torch._utils._rebuild_parameter, (data, requires_grad, hooks)


def apply_to_next_tensor(storage: torch.UntypedStorage, bits: int) -> None:
    """For a ``rebuild_cuda_tensor`` of PyTorch's own that this thread is running."""
    if not setters.passes():
        return
    stock, thread = torch._utils._rebuild_tensor, threading.get_ident()

    def rebuild_once(*arguments: Any) -> Any:
        tensor = stock(*arguments)
        if threading.get_ident() == thread:
            torch._utils._rebuild_tensor = stock
            if tensor.untyped_storage() is opened():
                apply(tensor, bits)
        return tensor

    # The caller may make no tensor at all, and must still be able to drop the storage.
    opened = weakref.ref(storage)
    torch._utils._rebuild_tensor = rebuild_once  # type: ignore[assignment]
