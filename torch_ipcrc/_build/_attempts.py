"""One process compiles, and the others take its result: the library, or the report of a failure."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import _torch_ipcrc_entry
from _torch_ipcrc_entry import say

from .._compat import _versions
from . import _compile, _toolchain
from ._cache import failure_record, is_whole
from ._targets import Target

# Seconds for which TORCH_IPCRC_ENABLE=1 does not repeat a compile that has failed. Without this,
# every rank and loader worker of a job would wait for the same failure in turn.
REMEMBERED_FOR = 3600.0
# A compile that ran out of something may well succeed the next time.
_SHORTAGE = re.compile("No space left|quota exceeded|Killed|out of memory|annot allocate memory")
# Beside the cache's key, these decide which programs, headers and libraries the compiler finds.
_VARIABLES = "PATH", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH", "MAX_JOBS"
_CHANGED_BY_INSTALLS = "/etc/ld.so.cache", "/usr/include"


def compile_once(target: Target, sources: Path, library: Path) -> None:
    """Returns once ``library`` is there, or raises an ImportError."""
    began = time.time()
    with _only_builder(library.parent) as scratch:
        if is_whole(library):
            return
        recipe = _compile.Recipe.for_this_machine(target)
        record, conditions = failure_record(sources, target), _conditions(recipe)
        if (output := _recall(record, conditions, began)) is not None:
            raise ImportError(
                f"{_report(output, record)} This is the result of an earlier compile. "
                "`python -m torch_ipcrc build` tries again."
            )
        try:
            _compile.run(recipe, target, sources, scratch, library)
        except _compile.CompileError as error:
            with contextlib.suppress(OSError):
                record.write_text(f"{conditions}\n{time.time()}\n{error}", errors="replace")
            raise ImportError(_report(str(error), record)) from error
        record.unlink(missing_ok=True)


def _conditions(recipe: _compile.Recipe) -> str:
    """Changes when the user does any of the usual things to cure a failed compile."""
    variables = [os.environ.get(name) for name in _VARIABLES]
    installs = [os.path.getmtime(path) for path in _CHANGED_BY_INSTALLS if os.path.exists(path)]
    return hashlib.sha256(repr((recipe, variables, installs)).encode()).hexdigest()


def _recall(record: Path, conditions: str, began: float) -> str | None:
    """The output of a failed compile that there is no point in repeating."""
    try:
        recorded, when, output = record.read_text(errors="replace").split("\n", 2)
        age = began - float(when)
    except (OSError, ValueError):
        return None
    if recorded != conditions:
        return None
    failed_while_we_waited = began - time.time() <= age <= 0
    lasts = 0 < age < REMEMBERED_FOR and not _SHORTAGE.search(output)
    return output if failed_while_we_waited or (lasts and _torch_ipcrc_entry.switched_on) else None


def _report(output: str, record: Path) -> str:
    lines = output.strip().splitlines() or ["no output"]
    first_error = next((line for line in lines if "error:" in line), lines[-1]).strip()[:500]
    cure = f"Check that {record.parent} has free space. {_toolchain.GET_A_COMPILER}"
    if not _versions.is_tried():
        cure += f" Torch {torch.__version__} is untried, and may be the cause. {_versions.CURE}"
    return (
        f"torch_ipcrc did not compile with `{_toolchain.compiler_command()}` ({first_error}). "
        f"The whole output is in {record}. {cure}"
    )


@contextlib.contextmanager
def _only_builder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, while no other process builds in ``folder``.

    The kernel drops a flock when its process dies. The lock of PyTorch 2.11 is a file, which would
    outlive a killed build and hang every later one. A killed build's compilers go on writing, so
    each attempt has a folder of its own.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "flock").open("a"))
            # Closing would not do it, if a forked child had a copy of the descriptor.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say("waiting for another process to finish the compile")
                fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in folder.glob("build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            scratch = tempfile.mkdtemp(prefix="build-", dir=folder)
        except OSError as error:
            raise ImportError(
                f"torch_ipcrc can't keep its compiled library in {folder}: {error.strerror}. "
                "Set TORCH_EXTENSIONS_DIR to a folder that you can write."
            ) from None
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield Path(scratch)
