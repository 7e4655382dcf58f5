"""What ``import torch`` and vLLM run of torch_ipcrc, through their entry points.

Every program pays for this, so it is outside the package, whose import may compile.
"""

import importlib
import os
import sys
import warnings
from typing import Any

# Whether the package was imported only to open a message. It then installs nothing.
met_a_handle = False
# Whether TORCH_IPCRC_ENABLE, and not the program, began the first import of the package.
switched_on = False
# Whether vLLM has loaded our plug-in in this process.
loaded_by_vllm = False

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
        say(
            f"TORCH_IPCRC_ENABLE={text!r} is not valid, so it switches nothing on. "
            f"Give {FLAG_FORM}."
        )
        return False


def load() -> None:
    """Never raises, since that would fail ``import torch``."""
    if not is_enabled():
        _watch_for_handles()
    # Otherwise the program is importing the package itself, and gets any error from that.
    elif "torch_ipcrc" not in sys.modules:
        _switch_on()


def load_for_vllm() -> None:
    """vLLM calls this in each of its processes, whether or not the program has asked for us."""
    global loaded_by_vllm
    loaded_by_vllm = True
    if is_enabled():
        _pass_settings_to_ray_workers()
        # Such a worker gets its variables after `import torch`.
        if "torch_ipcrc" not in sys.modules and not switched_on:
            _switch_on()
    # Installing the allocator imports this, if that has happened.
    if integration := sys.modules.get("torch_ipcrc.integrations.vllm"):
        integration.plug_in()


def _pass_settings_to_ray_workers() -> None:
    name = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    prefixes = [one.strip() for one in os.environ.get(name, "").split(",") if one.strip()]
    os.environ[name] = ",".join(dict.fromkeys([*prefixes, "TORCH_IPCRC_"]))


def _switch_on() -> None:
    global switched_on
    switched_on = True
    try:
        with warnings.catch_warnings():
            # Our own warnings are shown, and no filter of the program's turns one into an error.
            warnings.simplefilter("ignore")
            warnings.simplefilter("default", RuntimeWarning)
            importlib.import_module("torch_ipcrc")
    except Exception as error:
        cause = str(error).removeprefix("torch_ipcrc: ")
        if not isinstance(error, (ImportError, ValueError)):
            cause = f"{type(error).__name__}: {cause}"
        say(f"TORCH_IPCRC_ENABLE has no effect, and this process runs on stock PyTorch: {cause}")


def _watch_for_handles() -> None:
    """Its private name can't be in ``torch_ipcrc/_compat/``, whose import is the package's."""
    from torch import UntypedStorage

    stock = getattr(UntypedStorage, "_new_shared_cuda", None)
    if stock is None:
        return

    def _new_shared_cuda(*items: Any, **options: Any) -> Any:
        global met_a_handle
        # The start of each of our handles, as in csrc/ipc/wire/envelope.cpp.
        if len(items) != 8 or not (isinstance(items[1], bytes) and items[1].startswith(b"\x7fipc")):
            return stock(*items, **options)
        met_a_handle = True
        return importlib.import_module("torch_ipcrc._sharing._stock_calls").open_first(*items)

    UntypedStorage._new_shared_cuda = staticmethod(_new_shared_cuda)  # type: ignore[method-assign]
