"""Classes that tests register. A peer that imports this has registered none of them."""

import collections
import dataclasses
import enum
import typing

import torch
from torch import nn
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    extra: object = None


class Rounding(str, enum.Enum):
    UP = "up"


@dataclasses.dataclass(frozen=True)
class Grouping:
    pass


@dataclasses.dataclass(frozen=True)
class PerRow(Grouping):
    dim: int


class Recipe(typing.NamedTuple):
    rounding: Rounding
    grouping: "Grouping | None"


class Output(collections.OrderedDict):
    """Like a model's output in transformers: a dict that is a pytree node."""


pytree.register_pytree_node(
    Output,
    lambda output: (list(output.values()), list(output)),
    lambda values, keys: Output(zip(keys, values, strict=True)),
)


class Scaled(torch.Tensor):
    """A wrapper subclass that has no ops, so a test fails if sending or receiving runs one."""

    def __new__(cls, codes, scale, recipe: Recipe | None = None, dtype=torch.float32):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes, scale, recipe=None, dtype=torch.float32):
        self.codes, self.scale, self.recipe = codes, scale, recipe

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["codes", "scale"], {"recipe": self.recipe, "dtype": self.dtype}

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        assert type(size) is torch.Size and len(stride) == len(size)
        return Scaled(**inner, **context)

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


class Tagged(torch.Tensor):
    pass


class TaggedParameter(nn.Parameter):
    pass
