"""What ``import torch`` runs of torch_ipcrc, through a ``torch.backends`` entry point.

Every program pays for this, so it is outside the package, whose import may compile.
"""

import importlib
import os
import sys
from typing import Any

# Whether the package was imported only to open a message. It then installs nothing.
met_a_handle = False
# Whether TORCH_IPCRC_ENABLE, and not the program, began the first import of the package.
switched_on = False

_ON = ("1", "true", "t", "on", "yes", "y", "enable", "enabled")
_OFF = ("0", "false", "f", "off", "no", "n", "disable", "disabled")
FLAG_FORM = "1, true, on or yes, or else 0, false, off or no"


def say(text: str) -> None:
    """Not a warning, which a filter could hide, or turn into a failure of ``import torch``."""
    if sys.stderr is not None:
        # In one write, since several processes may share the terminal.
        print(f"torch_ipcrc: {text}\n", end="", file=sys.stderr, flush=True)


def unquoted(text: str) -> str:
    """A file of variables may leave its quotes and line ends on a value."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def flag(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise ValueError
    return text.lower() in _ON


def is_enabled() -> bool:
    text = unquoted(os.environ.get("TORCH_IPCRC_ENABLE", ""))
    try:
        return bool(text) and flag(text)
    except ValueError:
        # Not a warning, which a filter could turn into a failure of `import torch`.
        print(
            f"torch_ipcrc: TORCH_IPCRC_ENABLE={text!r} is not valid, so it switches nothing on. "
            f"Give {FLAG_FORM}.",
            file=sys.stderr,
        )
        return False


def load() -> None:
    if is_enabled():
        importlib.import_module("torch_ipcrc")
    else:
        _watch_for_handles()


def _watch_for_handles() -> None:
    from torch import UntypedStorage

    stock = UntypedStorage._new_shared_cuda

    def _new_shared_cuda(*items: Any) -> Any:
        global met_a_handle
        # The start of each of our handles, as in csrc/ipc/wire/envelope.cpp.
        if len(items) != 8 or not (isinstance(items[1], bytes) and items[1].startswith(b"\x7fipc")):
            return stock(*items)
        met_a_handle = True
        return importlib.import_module("torch_ipcrc._sharing._stock_calls").open_first(*items)

    UntypedStorage._new_shared_cuda = staticmethod(_new_shared_cuda)  # type: ignore[method-assign]
