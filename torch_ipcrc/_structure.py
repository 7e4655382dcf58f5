"""Takes nested tensors apart into JSON values and storages, and puts them together again.

Nothing here unpickles or imports, so a ticket can't make its receiver run code. A node is a JSON
scalar, or a list that starts with its kind.
"""

import collections
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

MAX_DEPTH = 100

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_ROW_LAYOUTS = {str(layout): layout for layout in (torch.sparse_csr, torch.sparse_bsr)}
_COLUMN_LAYOUTS = {str(layout): layout for layout in (torch.sparse_csc, torch.sparse_bsc)}
_SCALARS = (type(None), bool, int, float, str)


class Flattener:
    """Changes no tensor, so that a refusal leaves everything as it was."""

    def __init__(self) -> None:
        self.storages: list[UntypedStorage] = []
        self.tensors: list[list[Any]] = []
        self._storage_index: dict[int, int] = {}
        # Keeps each tensor, or a later one could get its id.
        self._tensor_index: dict[int, tuple[int, Tensor]] = {}

    def node(self, obj: object, path: tuple[object, ...] = ()) -> Any:
        if isinstance(obj, Tensor):
            return ["tensor", self._tensor(obj, path)]
        if isinstance(obj, _SCALARS):
            return obj
        if isinstance(obj, bytes):
            return ["bytes", obj.hex()]
        if len(path) >= MAX_DEPTH:
            raise ValueError(
                f"share() takes {MAX_DEPTH} levels of nesting, and this has more, or contains "
                "itself. Flatten it."
            )
        if isinstance(obj, dict):
            items = [[self.node(k, (*path, k)), self.node(v, (*path, k))] for k, v in obj.items()]
            if not isinstance(obj, collections.OrderedDict):
                return ["dict", items]
            # A state_dict keeps its modules' versions there.
            return [
                "ordered",
                items,
                self.node(getattr(obj, "_metadata", None), (*path, "_metadata")),
            ]
        if isinstance(obj, (list, tuple)):
            items = [self.node(item, (*path, index)) for index, item in enumerate(obj)]
            if hasattr(obj, "_fields"):
                return ["named", items, type(obj).__name__, obj._fields]
            return ["list" if isinstance(obj, list) else "tuple", items]
        raise TypeError(
            f"{_name(path)} is of type {type(obj).__name__}, which share() can't send. It takes "
            "tensors, and dicts, lists and tuples of them and of plain values; for a module, pass "
            "its state_dict()."
        )

    def _tensor(self, tensor: Tensor, path: tuple[object, ...]) -> int:
        if id(tensor) not in self._tensor_index:
            if tensor.requires_grad and not tensor.is_leaf:
                raise RuntimeError(
                    f"{_name(path)} is part of an autograd graph, which can't cross processes. "
                    "Send its detach()."
                )
            record = self._record(tensor, path)
            self.tensors.append([isinstance(tensor, nn.Parameter), tensor.requires_grad, *record])
            self._tensor_index[id(tensor)] = len(self.tensors) - 1, tensor
        return self._tensor_index[id(tensor)][0]

    def _record(self, tensor: Tensor, path: tuple[object, ...]) -> list[Any]:
        layout = tensor.layout
        if layout is not torch.jagged and type(tensor) not in (Tensor, nn.Parameter, nn.Buffer):
            raise TypeError(
                f"{_name(path)} is a {type(tensor).__name__}, and a ticket can't name a subclass. "
                "Send the plain tensors in it, or put it on a torch.multiprocessing queue."
            )
        if layout is torch.strided and not tensor.is_nested and not tensor.is_quantized:
            return ["dense", *self._geometry(tensor, path), tensor.is_conj(), tensor.is_neg()]

        whole: Any = tensor.detach()
        if layout is torch.jagged:
            parts = whole.values(), whole.offsets(), whole.lengths(), whole._ragged_idx
            return ["jagged", self.node(parts, path)]
        if tensor.is_nested:
            shapes = [
                whole._nested_tensor_size(),
                whole._nested_tensor_strides(),
                whole._nested_tensor_storage_offsets(),
            ]
            return ["nested", self.node((whole.values(), *(s.tolist() for s in shapes)), path)]
        if tensor.is_quantized:
            return ["quantized", *self._geometry(tensor, path), self.node(_quantizer(whole), path)]
        if layout is torch.sparse_coo:
            parts = whole._indices(), whole._values(), whole.shape, whole.is_coalesced()
            return ["coo", self.node(parts, path)]
        if str(layout) in _ROW_LAYOUTS:
            parts = whole.crow_indices(), whole.col_indices(), whole.values(), whole.shape
        elif str(layout) in _COLUMN_LAYOUTS:
            parts = whole.ccol_indices(), whole.row_indices(), whole.values(), whole.shape
        else:
            raise TypeError(f"{_name(path)} has the layout {layout}. Send its to_dense().")
        return ["compressed", self.node(parts, path), str(layout)]

    def _geometry(self, tensor: Tensor, path: tuple[object, ...]) -> list[Any]:
        storage = tensor.untyped_storage()
        if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
            raise TypeError(
                f"{_name(path)} is on {tensor.device}. Move it to a CUDA GPU or the CPU."
            )
        if storage.nbytes() == 0 and tensor.numel() != 0:
            raise ValueError(f"{_name(path)} has had its storage freed. Give it memory first.")
        index = self._storage_index.setdefault(storage._cdata, len(self.storages))
        if index == len(self.storages):
            self.storages.append(storage)
        return [index, str(tensor.dtype), tensor.storage_offset(), tensor.shape, tensor.stride()]


def _name(path: tuple[object, ...]) -> str:
    return "obj" + "".join(f"[{step!r}]" for step in path)


def _quantizer(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return scales, zero_points, tensor.q_per_channel_axis()


class Builder:
    """The inverse of Flattener."""

    def __init__(self, storages: list[UntypedStorage], records: list[list[Any]]) -> None:
        self._storages = storages
        self._tensors: list[Tensor] = []
        # A record refers only to those before it.
        for is_parameter, requires_grad, kind, *fields in records:
            tensor = self._tensor(kind, fields)
            if is_parameter:
                tensor = nn.Parameter(tensor, requires_grad)
            elif requires_grad:
                tensor = tensor.detach().requires_grad_()
            self._tensors.append(tensor)

    def value(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, body, *rest = node
        if kind == "tensor":
            return self._tensors[body]
        if kind == "bytes":
            return bytes.fromhex(body)
        if kind in ("dict", "ordered"):
            items = {self.value(key): self.value(value) for key, value in body}
            if kind == "dict":
                return items
            ordered: Any = collections.OrderedDict(items)
            if rest[0] is not None:
                ordered._metadata = self.value(rest[0])
            return ordered
        values = [self.value(item) for item in body]
        if kind == "named":
            return collections.namedtuple(*rest, rename=True)(*values)
        return {"list": list, "tuple": tuple}[kind](values)

    def _tensor(self, kind: str, fields: list[Any]) -> Tensor:
        if kind == "dense":
            index, dtype, offset, size, stride, is_conj, is_neg = fields
            storage = self._storages[index]
            tensor = torch.empty(0, dtype=_DTYPES[dtype], device=storage.device)
            tensor.set_(storage, offset, size, stride)
            tensor = tensor.conj() if is_conj else tensor
            return tensor._neg_view() if is_neg else tensor
        if kind == "quantized":
            index, dtype, offset, size, stride, quantizer = fields
            storage = self._storages[index]
            tensor = _empty_quantized(size, _DTYPES[dtype], storage.device, *self.value(quantizer))
            return tensor.set_(storage, offset, size, stride)

        parts = self.value(fields[0])
        if kind == "jagged":
            return torch.nested.nested_tensor_from_jagged(*parts)
        if kind == "nested":
            shapes = (torch.tensor(part, dtype=torch.int64, device="cpu") for part in parts[1:])
            return torch._nested_view_from_buffer(parts[0], *shapes)
        where: dict[str, Any] = {"device": parts[1].device, "check_invariants": False}
        if kind == "coo":
            return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], **where)
        layout = (_ROW_LAYOUTS | _COLUMN_LAYOUTS)[fields[1]]
        return torch.sparse_compressed_tensor(*parts, layout=layout, **where)


def _empty_quantized(
    size: list[int],
    dtype: torch.dtype,
    device: torch.device,
    scale: Any,
    zero: Any,
    axis: Any = None,
) -> Tensor:
    if axis is None:
        return torch._empty_affine_quantized(
            size, scale=scale, zero_point=zero, dtype=dtype, device=device
        )
    return torch._empty_per_channel_affine_quantized(
        size, scales=scale, zero_points=zero, axis=axis, dtype=dtype, device=device
    )
