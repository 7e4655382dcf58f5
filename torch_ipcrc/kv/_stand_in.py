"""A tensor that has a shape and a dtype, and whose elements are elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

S = TypeVar("S", bound="StandIn")


class StandIn(Tensor):
    """``torch.distributed.checkpoint`` takes only instances of ``Tensor`` for tensors.

    An operation that a subclass does not define as a method raises, so that none can act on a copy
    and seem to have worked.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def _of(cls: type[S], shape: Sequence[int], dtype: torch.dtype) -> S:
        # With strides of zero, no count of bytes can overflow.
        made: S = Tensor._make_wrapper_subclass(
            cls, shape, strides=[0] * len(shape), dtype=dtype, device=torch.device("cpu")
        )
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
