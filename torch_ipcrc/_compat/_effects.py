"""Declares that an op has ordered effects, so that a compiler never drops, merges or moves it."""

import torch

from ._checks import check, expect_attributes, expect_parameters
from ._patches import Patches

# An op is defined for as long as its library lives.
_libraries: list[torch.library.Library] = []


@check("ordered effects", "torch.ops.ipcrc runs only outside torch.compile")
def ordered_effects() -> None:
    from torch._library.effects import EffectType

    expect_attributes(EffectType, "ORDERED")
    expect_parameters(torch.library.Library._register_effectful_op, "self op_name effect", True)


def new_library(patches: Patches, namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "DEF")
    _libraries.append(library)
    patches.callback(_libraries.remove, library)
    # Without this method, the ops go when the library is collected.
    patches.callback(getattr(library, "_destroy", lambda: None))
    return library


def declare_ordered(library: torch.library.Library, qualified_name: str) -> None:
    """If it can't, the op's fake kernel must refuse: see ``_inductor.prepare``."""
    if ordered_effects.failure is None:
        from torch._library.effects import EffectType

        library._register_effectful_op(qualified_name, EffectType.ORDERED)
