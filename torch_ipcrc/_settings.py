"""Every ``TORCH_IPCRC_`` environment variable. They are read once, at import."""

import functools
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from _torch_ipcrc_entry import FLAG_FORM, flag, unquoted

PREFIX = "TORCH_IPCRC_"
_NCCL_HOOK = [f"{prefix}NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK" for prefix in ("TORCH_", "")]


class Settings(NamedTuple):
    """A field's variable is its name in capitals, after the prefix."""

    allow_uids: tuple[int, ...] = ()
    auto_install: bool = True
    cublas: bool = True
    cxxflags: tuple[str, ...] = ()
    dir: str = ""
    enable: bool = False
    fixed_segments: bool = False
    linger: float = 5.0
    memory: str = "mapped"
    memory_saver: bool = True
    message_ttl: float | None = None
    pinned: bool = True
    pinned_idle_mb: int | None = None
    poll_streams: bool = True
    stream_timeout: float | None = None


def _seconds(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError
    return float(text)


def _positive_seconds(text: str) -> float:
    if not float(text) > 0:
        raise ValueError
    return float(text)


def _mebibytes(text: str) -> int:
    if not 0 <= int(text) < 2**43:
        raise ValueError
    return int(text)


def _memory(text: str) -> str:
    if text.lower() not in ("mapped", "classic"):
        raise ValueError
    return text.lower()


def _uids(text: str) -> tuple[int, ...]:
    uids = tuple(int(uid) for uid in re.split(r"[\s,;]+", text.strip(",; ")))
    if not all(0 <= uid < 2**32 for uid in uids):
        raise ValueError
    return uids


def _folder(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isdir(path):
        raise ValueError
    return path


_FORMS: dict[str, tuple[Callable[[str], Any], str]] = {
    "ALLOW_UIDS": (_uids, "numeric user ids with commas between them"),
    "AUTO_INSTALL": (flag, FLAG_FORM),
    "CUBLAS": (flag, FLAG_FORM),
    "CXXFLAGS": (lambda text: tuple(shlex.split(text)), "compiler flags, quoted as in a shell"),
    "DIR": (_folder, "a folder that exists"),
    "ENABLE": (flag, FLAG_FORM),
    "FIXED_SEGMENTS": (flag, FLAG_FORM),
    "LINGER": (_seconds, "a number of seconds, 0 or more"),
    "MEMORY": (_memory, "mapped or classic"),
    "MEMORY_SAVER": (flag, FLAG_FORM),
    "MESSAGE_TTL": (_positive_seconds, "a number of seconds above 0"),
    "PINNED": (flag, FLAG_FORM),
    "PINNED_IDLE_MB": (_mebibytes, "a whole number of MiB, 0 or more"),
    "POLL_STREAMS": (flag, FLAG_FORM),
    "STREAM_TIMEOUT": (_positive_seconds, "a number of seconds above 0"),
}


def parse(environ: Mapping[str, str]) -> Settings:
    """Raises ValueError for an unknown name or a bad value. An empty value counts as unset."""
    # NCCL then registers every segment, and expects each to stay as it is.
    registering = (
        environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in _NCCL_HOOK
    )
    values: dict[str, Any] = {"fixed_segments": any(registering)}
    for variable in [variable for variable in environ if variable.startswith(PREFIX)]:
        name, text = variable.removeprefix(PREFIX), environ[variable].strip()
        if name not in _FORMS:
            known = ", ".join(PREFIX + name for name in _FORMS)
            raise ValueError(
                f"{variable} is not a setting of torch_ipcrc. Unset it, or use one of {known}."
            )
        convert, form = _FORMS[name]
        if name != "CXXFLAGS":
            text = unquoted(text)
        try:
            if text:
                values[name.lower()] = convert(text)
        except ValueError:
            raise ValueError(f"{variable}={text!r} is not valid. Give {form}.") from None
    return Settings(**values)


@functools.cache
def settings() -> Settings:
    return parse(os.environ)
