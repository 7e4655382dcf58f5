"""PyTorch's own values, which travel with no registration: dtypes, devices, sizes and the like."""

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .._errors import IpcError

CONSTANT_CLASSES = torch.dtype, torch.layout, torch.memory_format, torch.qscheme
CONSTANTS: dict[str, Any] = {
    str(value): value for value in vars(torch).values() if type(value) in CONSTANT_CLASSES
}
TORCH_TUPLES = {
    cls: f"{cls.__module__}.{cls.__qualname__}"
    for cls in (torch.Size, PackedSequence, *vars(torch.return_types).values())
    if isinstance(cls, type) and issubclass(cls, tuple)
}
_TUPLES_BY_NAME = {name: cls for cls, name in TORCH_TUPLES.items()}


def take_apart(obj: object) -> tuple[Any, ...] | None:
    """None for any other object. The tuples are left to ``NamedTuples``."""
    if type(obj) in CONSTANT_CLASSES:
        return str(obj), "constant"
    if type(obj) is torch.device:
        return str(obj), "device"
    return None


def _look_up(table: dict[str, Any], name: str) -> Any:
    if name not in table:
        raise IpcError(
            f"this ticket holds a {name}, which torch {torch.__version__} does not have. Use the "
            "same version of torch on both sides."
        )
    return table[name]


def _tuple_from(*parts: Any) -> Any:
    *items, name = parts
    cls = _look_up(_TUPLES_BY_NAME, name)
    return cls._make(items) if cls is PackedSequence else cls(items)


BUILDERS: dict[str, Any] = {
    "constant": lambda name: _look_up(CONSTANTS, name),
    "device": torch.device,
    "torch tuple": _tuple_from,
}
