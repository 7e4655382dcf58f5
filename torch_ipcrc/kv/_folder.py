"""A table's folder: its files, how they are created, and what must hold when they are opened."""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import re
import struct
from collections.abc import Iterator

from ._errors import damaged, explain
from ._layout import DTYPES, MAX_BLOCK_BYTES, MAX_BLOCK_ROWS, MAX_ROWS, MAX_SHARDS, Layout
from ._library import library

FORMAT, VERSION = "torch_ipcrc.KVTensor", 1

_MANIFEST = "table.json"
# Created first and renamed last: while it exists, the other files hold no rows.
_DRAFT = "table.json.new"
_LOCK = "table.lock"
# Each shard's length at the last flush, so that an open can tell that one was cut short since.
_LENGTHS = "table.lengths"
_LENGTH = struct.Struct("<Q")
_OUR_FILES = re.compile(r"table\.(json\.new|lock|lengths)|shard-\d{4}\.mdb")
_libc = ctypes.CDLL(None)


class Folder:
    def __init__(self, path: str, new: Layout | None) -> None:
        """Opens the table at ``path``. If there is none, creates one with the layout ``new``."""
        self.path = path
        if not os.path.exists(self._file(_MANIFEST)):
            self._create_if_absent(new)
        self.layout = _read_manifest(self._file(_MANIFEST))
        self.writable = self._may_write()
        # After an open for writing, which gives a file a new number on some overlay file systems.
        self.identity = _identity(self._stat(_LOCK))
        self._check_lengths()

    def shard_file(self, shard: int) -> str:
        return self._file(_shard_name(shard))

    def sync(self) -> None:
        shards = range(self.layout.shards)
        if not self.is_in_place():
            raise explain(errno.ENOENT, self.path)
        lengths = b"".join(_LENGTH.pack(self._stat(_shard_name(n)).st_size) for n in shards)
        try:
            # The disk works on all files while this waits for each.
            for step in _start_writeback, _sync:
                for shard in shards:
                    step(self.shard_file(shard))
            with _opened(self._file(_LENGTHS), os.O_WRONLY) as descriptor:
                os.pwrite(descriptor, lengths, 0)
        except OSError as error:
            raise explain(error.errno or errno.EIO, self.path) from error

    def made_at(self) -> int:
        """Tells this table from an earlier one at its path, whose inodes it may have been given."""
        return self._stat(_MANIFEST).st_mtime_ns

    def is_in_place(self) -> bool:
        try:
            return _identity(os.stat(self._file(_LOCK))) == self.identity
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _may_write(self) -> bool:
        try:
            with _opened(self._file(_LOCK), os.O_RDWR):
                return True
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT):
                return False
            raise

    def _check_lengths(self) -> None:
        if self._stat(_LENGTHS).st_size != self.layout.shards * _LENGTH.size:
            raise damaged(self._file(_LENGTHS), "has the wrong length")
        with open(self._file(_LENGTHS), "rb") as file:
            lengths = file.read()
        for shard, (flushed,) in enumerate(_LENGTH.iter_unpack(lengths)):
            if (length := self._stat(_shard_name(shard)).st_size) < flushed:
                raise damaged(self.shard_file(shard), f"has {length} of its {flushed} bytes")

    def _create_if_absent(self, layout: Layout | None) -> None:
        if not os.path.exists(self.path):
            if layout is None:
                raise self._absent()
            os.makedirs(self.path, exist_ok=True)
        if not os.path.isdir(self.path):
            raise NotADirectoryError(errno.ENOTDIR, "a table is a folder, not a file", self.path)
        with _opened(self.path, os.O_RDONLY) as descriptor:
            # Not in a generator, which Ctrl-C could leave suspended with the lock.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                self._create_if_empty(layout)
            finally:
                # Closing would not do it, if a forked child had a copy of the descriptor.
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    def _absent(self) -> FileNotFoundError:
        message = "there is no table here. Give a shape to create one"
        return FileNotFoundError(errno.ENOENT, message, self.path)

    def _create_if_empty(self, layout: Layout | None) -> None:
        names = set(os.listdir(self.path)) - {"lost+found"}
        if _MANIFEST in names:
            return
        if names and not (_DRAFT in names and all(map(_OUR_FILES.fullmatch, names))):
            raise ValueError(
                f"{self.path} is not a table: it has files, and no {_MANIFEST}. Give the "
                "folder of a table, or a new or empty one."
            )
        if layout is None:
            raise self._absent()
        try:
            self._remove_unfinished()
            self._create(layout)
        except BaseException:
            self._remove_unfinished()
            raise

    def _create(self, layout: Layout) -> None:
        self._write(_DRAFT, _manifest(layout))
        shards = [self.shard_file(shard) for shard in range(layout.shards)]
        for path in shards:
            library().create_shard(os.fsencode(path))
        self._write(_LOCK, b"")
        self._write(_LENGTHS, b"".join(_LENGTH.pack(os.path.getsize(path)) for path in shards))
        for path in *shards, *map(self._file, [_DRAFT, _LOCK, _LENGTHS]), self.path:
            _sync(path)
        os.rename(self._file(_DRAFT), self._file(_MANIFEST))
        _sync(self.path)
        with contextlib.suppress(PermissionError):
            _sync(os.path.dirname(self.path))

    def _remove_unfinished(self) -> None:
        names = os.listdir(self.path)
        if _DRAFT in names:
            for name in sorted(filter(_OUR_FILES.fullmatch, names), key=_DRAFT.__eq__):
                os.unlink(self._file(name))

    def _write(self, name: str, data: bytes) -> None:
        with open(self._file(name), "xb") as file:
            file.write(data)

    def _stat(self, name: str) -> os.stat_result:
        try:
            return os.stat(self._file(name))
        except FileNotFoundError:
            raise damaged(self._file(name), "is missing") from None

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)


def _manifest(layout: Layout) -> bytes:
    fields = {
        "format": FORMAT,
        "version": VERSION,
        "shape": [layout.rows, layout.width],
        "dtype": str(layout.dtype).removeprefix("torch."),
        "shards": layout.shards,
        "block_rows": layout.block_rows,
        "stripe_blocks": layout.stripe_blocks,
    }
    return json.dumps(fields).encode() + b"\n"


def _read_manifest(path: str) -> Layout:
    with open(path, "rb") as file:
        try:
            fields = json.loads(file.read(2**16))
        except (ValueError, RecursionError):
            fields = None
    folder = os.path.dirname(path)
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(
            f"{folder} is not a table: its {_MANIFEST} is damaged or is another program's. Give "
            "the folder of a table, or a new or empty one."
        )
    if type(version := fields.get("version")) is int and version > VERSION:
        raise ValueError(
            f"the table in {folder} has format version {version}, which is newer than the "
            f"{VERSION} that this torch_ipcrc reads. Upgrade torch_ipcrc."
        )
    match fields:
        case {
            "version": 1,
            "shape": [int(rows), int(width)],
            "dtype": str(dtype),
            "shards": int(shards),
            "block_rows": int(block_rows),
            "stripe_blocks": int(stripe_blocks),
        } if (
            dtype in DTYPES
            and 0 <= rows <= MAX_ROWS
            and 1 <= shards <= MAX_SHARDS
            and 1 <= block_rows <= MAX_BLOCK_ROWS
            and 1 <= block_rows * width * DTYPES[dtype].itemsize <= MAX_BLOCK_BYTES
            and 1 <= stripe_blocks <= 2**16
        ):
            return Layout(rows, width, DTYPES[dtype], shards, block_rows, stripe_blocks)
    raise damaged(path, "lacks a field, or has one that is out of range")


def _shard_name(shard: int) -> str:
    return f"shard-{shard:04}.mdb"


def _identity(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_dev, stat.st_ino


def _start_writeback(path: str) -> None:
    """Only a hint, so an error is left for fsync to report."""
    with _opened(path, os.O_RDONLY) as descriptor:
        whole, write = ctypes.c_int64(0), 2
        _libc.sync_file_range(descriptor, whole, whole, write)


def _sync(path: str) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
