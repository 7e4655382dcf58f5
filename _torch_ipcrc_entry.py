"""What ``import torch`` runs of torch_ipcrc, through a ``torch.backends`` entry point.

Every program pays for this, so it is outside the package, whose import may compile.
"""

import importlib
import os
from typing import Any

# Whether the package was imported only to open a message. It then installs nothing.
met_a_handle = False


def load() -> None:
    # The package says what is wrong with any other value than 1.
    if os.environ.get("TORCH_IPCRC_ENABLE", "").strip() not in ("", "0"):
        importlib.import_module("torch_ipcrc")
    else:
        _watch_for_handles()


def _watch_for_handles() -> None:
    from torch import UntypedStorage

    stock = UntypedStorage._new_shared_cuda

    def _new_shared_cuda(*items: Any) -> Any:
        global met_a_handle
        # The start of each of our handles, as in csrc/share/envelope.cpp.
        if len(items) != 8 or not (isinstance(items[1], bytes) and items[1].startswith(b"\x7fipc")):
            return stock(*items)
        met_a_handle = True
        return importlib.import_module("torch_ipcrc._stock_calls")._new_shared_cuda(*items)

    UntypedStorage._new_shared_cuda = staticmethod(_new_shared_cuda)  # type: ignore[method-assign]
