"""The libraries that ``csrc/`` is compiled into."""

from typing import NamedTuple


class Target(NamedTuple):
    module: str
    # The folders of ``csrc/`` whose files it is made from, and those among them that it leaves out.
    folders: tuple[str, ...]
    without: tuple[str, ...]
    # Parsing headers is most of a compile, so the files that begin with each group of prefixes, and
    # with no earlier one, are compiled as one. The slowest come first.
    units: dict[str, tuple[str, ...]]
    uses_torch: bool
    # For messages: what is compiled, when that happens, and how long it takes.
    subject: str
    occasion: str
    duration: str


MAIN = Target(
    module="torch_ipcrc_native",
    folders=("",),
    without=("kv/",),
    units={
        "bindings": ("torch/python/",),
        "ipc": ("ipc/",),
        "torch": ("torch/",),
        "heap": ("heap/", "memory/"),
        "driver": ("driver/", "os/"),
        "runtime": ("",),
    },
    uses_torch=True,
    subject="itself",
    occasion="at first import",
    duration="about a minute",
)
# A library of its own, so that a program that has no table never compiles it.
TABLE = Target(
    module="torch_ipcrc_kv",
    folders=("kv/", "os/"),
    without=(),
    units={
        "table": ("kv/", "os/byte_locks", "os/descriptor", "os/fork", "os/interrupt", "os/mutex")
    },
    uses_torch=False,
    subject="KVTensor",
    occasion="at its first use or in `python -m torch_ipcrc build`",
    duration="some seconds",
)
