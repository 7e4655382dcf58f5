"""Takes instances of registered classes apart, and puts them together again."""

import dataclasses
import enum
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import _pytree, _tensors
from .._errors import IpcError
from ._places import Attribute, Place
from ._registry import REGISTERED, class_named, form_of, name_of


def take_apart(obj: Any, place: Place) -> tuple[Any, ...]:
    name, form = name_of(type(obj)), form_of(type(obj))
    assert form is not None
    return *_FORMS[form][0](obj, place), name, form, "registered"


def _instance_from(*parts: Any) -> Any:
    *state, name, form = parts
    cls = class_named(name)
    try:
        if form_of(cls) != form:
            raise TypeError(f"its form is {form!r} in the sender, and {form_of(cls)!r} here")
        return _FORMS[form][1](cls, *state)
    except MemoryError:
        raise
    except Exception as error:
        raise IpcError(
            f"this ticket's {name} could not be rebuilt ({type(error).__name__}: {error}). Use the "
            "same definition of the class on both sides."
        ) from error


@functools.lru_cache(maxsize=256)
def _slots_of(cls: Any) -> dict[str, Any]:
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is types.MemberDescriptorType}


def _attributes_of(obj: Any) -> dict[str, Any]:
    """What is stored in it, whatever its properties and descriptors would make of that."""
    stored = dict(getattr(obj, "__dict__", ()))
    # Left by a call such as Batch[int](), for type checkers.
    stored.pop("__orig_class__", None)
    for name, slot in _slots_of(obj.__class__).items():
        if hasattr(obj, name):
            stored[name] = slot.__get__(obj)
    return {Attribute(name): value for name, value in stored.items()}


def _with_attributes(obj: Any, attributes: dict[str, Any]) -> Any:
    slots = _slots_of(obj.__class__)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(obj, value)
        else:
            vars(obj)[name] = value
    return obj


def _fields_of(cls: Any) -> str:
    names = cls._fields if issubclass(cls, tuple) else [f.name for f in dataclasses.fields(cls)]
    return ", ".join(names)


def _check_fields(cls: type, sent: str) -> None:
    if sent != _fields_of(cls):
        raise TypeError(f"its fields are ({sent}) in the sender, and ({_fields_of(cls)}) here")


def _check_context(value: Any, place: Place) -> None:
    """A class's code may compare its enums by identity, so none may arrive as an int or a str."""
    if isinstance(value, enum.Enum) and type(value) not in REGISTERED:
        name = type(value).__name__
        raise TypeError(
            f"{place} has the enum {name} in its context, which is not registered. Call "
            f"torch_ipcrc.register({name}) here and in each receiver."
        )
    if isinstance(value, (dict, list, tuple)):
        for item in value.items() if isinstance(value, dict) else value:
            _check_context(item, place)
    elif dataclasses.is_dataclass(type(value)):
        _check_context(_attributes_of(value), place)


def _dataclass_parts(obj: Any, _: Place) -> tuple[Any, ...]:
    return _attributes_of(obj), _fields_of(type(obj))


def _dataclass_from(cls: type, attributes: dict[str, Any], fields: str) -> Any:
    _check_fields(cls, fields)
    # A second __post_init__ could change or copy the tensors.
    return _with_attributes(object.__new__(cls), attributes)


def _named_tuple_parts(obj: Any, _: Place) -> tuple[Any, ...]:
    return dict(zip(map(Attribute, obj._fields), obj, strict=True)), _fields_of(type(obj))


def _named_tuple_from(cls: Any, items: dict[str, Any], fields: str) -> Any:
    _check_fields(cls, fields)
    return tuple.__new__(cls, [items[name] for name in cls._fields])


def _enum_parts(member: Any, _: Place) -> tuple[Any, ...]:
    # A combination of flags has no name of its own.
    return (member.value if isinstance(member, enum.Flag) else member.name,)


def _enum_from(cls: Any, key: Any) -> Any:
    return cls(key) if issubclass(cls, enum.Flag) else cls[key]


def _node_parts(node: Any, place: Place) -> tuple[Any, ...]:
    children, context = _pytree.flatten_node(node)
    _check_context(context, place)
    return ({Attribute("<children>"): children, Attribute("<context>"): context},)


def _node_from(cls: type, parts: dict[str, Any]) -> Any:
    return _pytree.unflatten_node(cls, *parts.values())


def _subclass_parts(tensor: Tensor, _: Place) -> tuple[Any, ...]:
    data = Tensor.as_subclass(tensor, Tensor).detach()
    return _attributes_of(tensor), {Attribute("data"): data}, tensor.requires_grad


def _subclass_from(
    cls: type[Tensor], attributes: dict[str, Any], data: dict[str, Tensor], requires_grad: bool
) -> Any:
    tensor = _with_attributes(data["data"].as_subclass(cls), attributes)
    return with_flags(tensor, False, requires_grad)


def _wrapper_parts(tensor: Any, place: Place) -> tuple[Any, ...]:
    names, context = tensor.__tensor_flatten__()
    _check_context(context, place)
    inner = {Attribute(name): without_graph(getattr(tensor, name)) for name in names}
    geometry = tuple(tensor.shape), tensor.stride()
    return inner, {Attribute("<context>"): context}, *geometry, *flags_of(tensor)


def _wrapper_from(
    cls: Any, inner: dict[str, Any], context: dict[str, Any], size: Any, stride: Any, *flags: bool
) -> Any:
    tensor = cls.__tensor_unflatten__(inner, context["<context>"], torch.Size(size), stride)
    return with_flags(tensor, *flags)


def without_graph(inner: Any) -> Any:
    """A wrapper can be a leaf though a tensor inside it is not."""
    return inner.detach() if isinstance(inner, Tensor) and not inner.is_leaf else inner


def flags_of(tensor: Tensor) -> tuple[bool, bool]:
    return isinstance(tensor, nn.Parameter), tensor.requires_grad


def with_flags(tensor: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    if is_parameter:
        _tensors.mark_as_parameter(tensor)
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    return tensor


_FORMS: dict[str, tuple[Callable[[Any, Place], tuple[Any, ...]], Callable[..., Any]]] = {
    "dataclass": (_dataclass_parts, _dataclass_from),
    "named tuple": (_named_tuple_parts, _named_tuple_from),
    "enum": (_enum_parts, _enum_from),
    "pytree node": (_node_parts, _node_from),
    "tensor subclass": (_subclass_parts, _subclass_from),
    "wrapper subclass": (_wrapper_parts, _wrapper_from),
}
BUILDERS: dict[str, Any] = {"registered": _instance_from, "class": class_named}
