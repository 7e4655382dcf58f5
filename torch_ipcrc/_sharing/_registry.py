"""The classes that may travel in tickets. A name in a ticket is only ever a key of this table."""

import collections
import contextlib
import dataclasses
import enum
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._compat import _dtensors, _pytree, _tensors
from .._errors import IpcError
from ._torch_values import CONSTANT_CLASSES, TORCH_TUPLES

_Class = TypeVar("_Class", bound=type)

# Each class's name in tickets. The compiled code reads this too.
REGISTERED: dict[type, str] = {}
_BY_NAME: dict[str, type] = {}

_NEED_NO_CALL = {dict, list, tuple, collections.OrderedDict, Tensor, nn.Parameter}
_NEED_NO_CALL |= {torch.device, *CONSTANT_CLASSES, *TORCH_TUPLES}


def register(cls: _Class) -> _Class:
    """Lets instances of ``cls`` travel in tickets. Call it in the sender and in each receiver.

    It takes a dataclass, a pytree node, a tensor subclass, a named tuple or an enum, and returns
    it, so it can be a decorator. A tensor subclass brings along the dataclasses, named tuples and
    enums that its constructor's annotations name.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register() takes a class, and got an instance of {type(cls).__name__}.")
    if cls in _NEED_NO_CALL or _dtensors.is_dtensor_class(cls):
        return cls
    form = form_of(cls)
    if form is None:
        raise TypeError(_why_formless(cls))
    for one in cls, *(_context_classes(cls) if issubclass(cls, Tensor) else ()):
        # A spawned child imports its parent's script under another name.
        module = "__main__" if one.__module__ == "__mp_main__" else one.__module__
        name = f"{module}.{one.__qualname__}"
        _BY_NAME[name] = one
        REGISTERED[one] = name
    return cls


def form_of(cls: type) -> str | None:
    """How instances of this class are taken apart. None if there is no way."""
    if issubclass(cls, Tensor):
        if hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__"):
            return "wrapper subclass"
        return None if _tensors.has_own_dispatch(cls) else "tensor subclass"
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "named tuple"
    # A defaultdict's context is a function.
    if _pytree.is_node(cls) and cls is not collections.defaultdict:
        return "pytree node"
    # The fields of a dataclass that is also a container leave its items out.
    is_builtin = issubclass(cls, (dict, list, tuple, set, str, bytes, int, float))
    return "dataclass" if dataclasses.is_dataclass(cls) and not is_builtin else None


def _why_formless(cls: type) -> str:
    if issubclass(cls, Tensor):
        return (
            f"{cls.__qualname__} has a __torch_dispatch__, so its data may lie in other tensors. "
            "Give it __tensor_flatten__ and __tensor_unflatten__."
        )
    return (
        f"register() can't take {cls.__qualname__} apart. Make it a dataclass, or a node of "
        "PyTorch's pytree, before the call: as a decorator, register goes above the others."
    )


def _context_classes(cls: type) -> list[type]:
    """What a tensor subclass's context is likely to hold, which few of its users could name."""
    found: list[type] = []
    waiting = [*_annotated_in(cls.__new__), *_annotated_in(cls.__init__)]  # type: ignore[misc]
    while waiting:
        one = waiting.pop()
        if typing.get_origin(one):
            waiting += typing.get_origin(one), *typing.get_args(one)
        elif _is_record(one) and one not in found:
            # Newer subclasses are found first, and must be registered after their old namesakes.
            found.insert(0, one)
            waiting += *_annotated_in(one), *type.__subclasses__(one)
    return found


def _is_record(annotation: object) -> bool:
    if not isinstance(annotation, type) or annotation in TORCH_TUPLES:
        return False
    return form_of(annotation) in ("dataclass", "named tuple", "enum")


def _annotated_in(owner: Any) -> Iterator[Any]:
    # An annotation may name what is imported only for a type checker, or is not defined yet.
    with contextlib.suppress(Exception):
        yield from typing.get_type_hints(owner).values()


def name_of(cls: type) -> str:
    name = REGISTERED[cls]
    if _BY_NAME[name] is not cls:
        raise TypeError(
            f"another class has since been registered as {name}, and a receiver would build that "
            "one. Make the object again from the new class, or give each class its own name."
        )
    return name


def class_named(name: str) -> Any:
    if name in _BY_NAME:
        return _BY_NAME[name]
    short = name.rpartition(".")[2]
    namesakes = [other for other in _BY_NAME if other.endswith(f".{short}")]
    cure = (
        f"It has {namesakes[0]}: register the class from the same module on both sides"
        if namesakes
        else f"Call torch_ipcrc.register({short}) here too"
    )
    raise IpcError(
        f"this ticket holds a {name}, which this process has not registered. {cure}, and "
        "receive it again."
    )
