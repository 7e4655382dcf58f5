"""The life of an open table: opening, calls and closing."""

import errno
import os
import sys
import time
import weakref

from .._compat import _tracers
from ._folder import Folder
from ._layout import Layout
from ._library import Call, library


class _Writer:
    """The process that has written to a folder, by any of its opens. A forked child has not."""

    pid: int | None = None


_writers: weakref.WeakValueDictionary[tuple[int, int], _Writer] = weakref.WeakValueDictionary()


def refuse_tracing() -> None:
    """A tracer sees none of a call's work, and would record a look-up as ``torch.empty``."""
    if _tracers.is_tracing():
        raise RuntimeError(
            "a KVTensor can't be traced, as by make_fx or torch.jit.trace. Look the rows up "
            "outside, and pass them in."
        )


class Handle:
    """One open of a folder. It is closed apart from any other open of the same folder."""

    def __init__(self, path: str, new: Layout | None) -> None:
        native = library()
        self.folder = folder = Folder(path, new)
        self.path, self.layout = path, folder.layout
        sizes = self.layout.sizes()
        self._table = native.Table(os.fsencode(path), folder.identity, folder.writable, sizes)
        self._writer: _Writer | None = _writers.setdefault(folder.identity, _Writer())
        # From being unpickled until it writes: the table's stamp() when it was pickled.
        self.pickled_at: tuple[int, ...] | None = None

    @property
    def closed(self) -> bool:
        return self._table.is_closed()

    def call(self) -> Call:
        """All use of the table is inside a ``with`` of this or of ``writing()``."""
        return self._table.call()

    def stamp(self) -> tuple[int, int]:
        """Changes with every write, and when the folder is made again."""
        with self.call() as call:
            return call.count_commits(), self.folder.made_at()

    def writing(self, rows: range) -> Call:
        refuse_tracing()
        if not (self.folder.writable or self.closed):
            message = "the table can only be read. Copy it to a folder that you may write to"
            raise PermissionError(errno.EACCES, message, self.path)
        if (writer := self._writer) is not None:
            writer.pid = os.getpid()
        self.pickled_at = None
        return self._table.call(rows.start, len(rows))

    def flush(self) -> None:
        with self.call():
            if self.folder.writable:
                self.folder.sync()

    def close(self) -> None:
        """If Ctrl-C ends it, the next one does the rest."""
        self._table.close()
        # Once the interpreter is exiting, a daemon thread's call never ends.
        while not sys.is_finalizing() and self._table.has_calls_to_wait_for():
            time.sleep(0.001)
        writer = self._writer
        try:
            if writer is not None and writer.pid == os.getpid() and self.folder.is_in_place():
                self.folder.sync()
        except OSError:
            self._writer = None
            raise
        self._writer = None
