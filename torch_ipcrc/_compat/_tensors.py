"""The parts of sparse, nested and quantized tensors, and what subclasses of ``Tensor`` need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._checks import check, expect, expect_attributes, expect_uses


def _expect_op(name: str, arguments: str) -> None:
    found = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
    wanted = arguments.split()
    expect(found[: len(wanted)] == wanted, f"aten::{name} takes ({', '.join(found)})")


@check("sparse COO tensors' parts", "tickets can't carry such tensors")
def coo() -> None:
    expect_attributes(Tensor, "_indices _values")


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The public methods refuse a tensor that is not coalesced."""
    coo.require()
    return tensor._indices(), tensor._values()


@check("jagged tensors' parts", "tickets can't carry such tensors")
def jagged() -> None:
    from torch.nested._internal.nested_tensor import NestedTensor

    expect_uses(NestedTensor.__new__, "_ragged_idx")
    expect_attributes(NestedTensor, "_maybe_min_seqlen _maybe_max_seqlen")


def jagged_geometry(tensor: Any) -> tuple[int, int | None, int | None]:
    """Its ragged dimension, and the least and greatest length there if it knows them."""
    jagged.require()
    return int(tensor._ragged_idx), tensor._maybe_min_seqlen, tensor._maybe_max_seqlen


_NESTED_SHAPES = "_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets"


@check("strided nested tensors' parts", "tickets can't carry such tensors")
def nested() -> None:
    expect_attributes(Tensor, _NESTED_SHAPES)
    expect_attributes(torch, "_nested_view_from_buffer")
    _expect_op("_nested_view_from_buffer", "self nested_size nested_strides offsets")


def nested_shapes(tensor: Tensor) -> list[Any]:
    """The sizes, strides and offsets of its components, as lists."""
    nested.require()
    return [getattr(tensor, name)().tolist() for name in _NESTED_SHAPES.split()]


def nested_view(values: Tensor, shapes: Sequence[Any]) -> Tensor:
    nested.require()
    tensors = (torch.tensor(shape, dtype=torch.int64, device="cpu") for shape in shapes)
    return torch._nested_view_from_buffer(values, *tensors)


@check("quantized tensors' constructors", "tickets can't carry such tensors")
def quantized() -> None:
    expect_attributes(torch, "_empty_affine_quantized _empty_per_channel_affine_quantized")
    _expect_op("_empty_affine_quantized", "size dtype layout device pin_memory scale zero_point")
    _expect_op("_empty_per_channel_affine_quantized", "size scales zero_points axis dtype")


def empty_quantized(
    dtype: torch.dtype,
    device: torch.device,
    scale: Any,
    zero: Any,
    axis: Any = None,
) -> Tensor:
    quantized.require()
    # With no elements: an expanded tensor can have more than any memory holds.
    size = [0]
    if axis is None:
        return torch._empty_affine_quantized(
            size, scale=scale, zero_point=zero, dtype=dtype, device=device
        )
    return torch._empty_per_channel_affine_quantized(
        size, scales=scale, zero_points=zero, axis=axis, dtype=dtype, device=device
    )


@check("the mark of a subclass's Parameter", "tickets can't carry such parameters")
def parameter_mark() -> None:
    probe: Any = torch.empty(0, device="cpu")
    probe._is_param = True
    expect(isinstance(probe, nn.Parameter), "_is_param does not make a Parameter")


def mark_as_parameter(tensor: Any) -> None:
    """``nn.Parameter()`` would also detach it, which may copy it or drop its attributes."""
    parameter_mark.require()
    tensor._is_param = True


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


# As a subclass's ``__torch_function__``, it sends every op straight to ``__torch_dispatch__``.
NO_TORCH_FUNCTION: Any = getattr(torch._C, "_disabled_torch_function_impl", None)


@check("wrapper subclasses of Tensor", "there is no KVTensor")
def wrapper_subclass() -> None:
    class Probe(Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
        __torch_dispatch__: Any = classmethod(lambda *_: NotImplemented)

    made = _make_wrapper(Probe, (2**40, 3), torch.int8)
    expect(type(made) is Probe and made.shape == (2**40, 3), "one has another class or shape")


def without_elements(kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Any:
    """An instance of ``kind`` on the CPU that has no memory."""
    wrapper_subclass.require()
    return _make_wrapper(kind, shape, dtype)


def _make_wrapper(kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # With strides of zero, no count of bytes can overflow.
    return Tensor._make_wrapper_subclass(
        kind, shape, strides=[0] * len(shape), dtype=dtype, device=torch.device("cpu")
    )
