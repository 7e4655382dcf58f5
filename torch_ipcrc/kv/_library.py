"""Compiles ``csrc/kv/`` when the first table is opened, and gives it LMDB."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import Protocol, cast

from .. import _build
from ._errors import explain


class Call(Protocol):
    """``Call`` of ``csrc/kv/call.h``. Ids and rows are given by their addresses."""

    def __enter__(self) -> "Call": ...
    def __exit__(self, *exception: object) -> None: ...
    def read_range(self, start: int, count: int, out: int, /) -> None: ...
    def write_range(self, start: int, count: int, data: int, /) -> None: ...
    def read_rows(self, ids: int, count: int, out: int, /) -> None: ...
    def write_rows(self, ids: int, count: int, data: int, /) -> None: ...
    def replace(self, start: int, length: int, ids: int, count: int, data: int, /) -> None: ...
    def count_commits(self) -> int: ...
    def stored_runs(self, start: int, count: int, gap: int, /) -> bytearray:
        """The start and the length of each run, in 64 bits."""


class Table(Protocol):
    def call(self, start: int = 0, count: int = 0, /) -> Call:
        """Inside its ``with``, no other call writes to these rows."""

    def close(self) -> None: ...
    def is_closed(self) -> bool: ...
    def has_calls_to_wait_for(self) -> bool: ...


class Library(Protocol):
    def configure(self, lmdb: bytes, explain: object, /) -> bool: ...
    def create_shard(self, path: bytes, /) -> None: ...
    def Table(
        self, path: bytes, identity: tuple[int, int], writable: bool, layout: tuple[int, ...], /
    ) -> Table: ...


@functools.cache
def library() -> Library:
    spec = importlib.util.find_spec("lmdb")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("KVTensor needs LMDB. Run `pip install lmdb`.", name="lmdb")
    module = cast(Library, _build.load(_build.source_folder(), _build.TABLE))
    # The package's extension module has LMDB in it, or is linked to the system's.
    folder = Path(spec.submodule_search_locations[0])
    if not any(module.configure(os.fsencode(path), explain) for path in folder.rglob("*.so")):
        raise ImportError(
            f"KVTensor needs LMDB 0.9, and the package in {folder} has no library that exports it. "
            "Run `pip install --force-reinstall lmdb`."
        )
    return module
