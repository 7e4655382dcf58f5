"""A tensor that has a shape and a dtype, and whose elements are elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from .._compat import _tensors

S = TypeVar("S", bound="StandIn")


def _unsupported(
    what: object, cure: str = "Read rows with narrow() or get_weights_by_ids(), and use those."
) -> RuntimeError:
    return RuntimeError(f"a KVTensor's rows are on disk, so it does not support {what}. {cure}")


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
            raise _unsupported(func, cure)
        raise _unsupported(func)

    def _refuse_its_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _unsupported("access to its memory")

    # These pass the dispatcher by.
    __dlpack__ = apply_ = map_ = map2_ = _refuse_its_memory

    def detach(self: S) -> S:
        return self

    def share_memory_(self: S) -> S:
        """Every process that opens the folder shares the rows already."""
        return self
