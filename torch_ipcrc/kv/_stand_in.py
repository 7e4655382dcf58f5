"""A tensor that has a shape and a dtype, and whose elements are elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat import _tensors

S = TypeVar("S", bound="StandIn")


class StandIn(Tensor):
    """``torch.distributed.checkpoint`` takes only instances of ``Tensor`` for tensors.

    An operation that a subclass does not define as a method raises, so that none can act on a copy
    and seem to have worked.
    """

    __torch_function__ = _tensors.NO_TORCH_FUNCTION

    @classmethod
    def _of(cls: type[S], shape: Sequence[int], dtype: torch.dtype) -> S:
        made: S = _tensors.without_elements(cls, shape, dtype)
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.new_empty.default:
            # How async_save begins to copy a tensor.
            cure = "If this is async_save, use save: a table can't be staged in memory."
        else:
            cure = "Read rows with narrow() or get_weights_by_ids(), and use those."
        raise RuntimeError(f"a KVTensor's rows are on disk, so it does not support {func}. {cure}")

    def detach(self: S) -> S:
        return self

    def share_memory_(self: S) -> S:
        """Every process that opens the folder shares the rows already."""
        return self
