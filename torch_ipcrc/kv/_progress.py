"""Reports how far a long load or save has come."""

import sys
import threading
import time
from collections.abc import Callable

Report = Callable[[int, int], object]


class Progress:
    def __init__(self, report: Report | bool | None, path: str, rows: int, width: int) -> None:
        if not (report is None or isinstance(report, bool) or callable(report)):
            raise TypeError(
                f"progress must be True or a function of (done, total), and is {report!r}."
            )
        self._report = self._print if report is True else report
        self._path, self._rows, self._width = path, rows, width
        self._elements = 0
        self._printed_at = time.monotonic()
        self._mutex = threading.Lock()

    def advance(self, elements: int) -> None:
        """It counts elements, and reports rows, since a checkpoint may be cut by columns too."""
        if self._report:
            with self._mutex:
                self._elements += elements
                self._report(self._elements // self._width, self._rows)

    def _print(self, done: int, total: int) -> None:
        if done == total or time.monotonic() - self._printed_at >= 1:
            self._printed_at = time.monotonic()
            line = f"{self._path}: {done:,} of {total:,} rows ({100 * done // max(total, 1)}%)\n"
            sys.stderr.write(line)
