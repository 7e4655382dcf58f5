"""Compiles ``csrc/`` once for each set of sources, torch, Python and compiler, and loads it."""

from pathlib import Path
from types import ModuleType

from _torch_ipcrc_entry import say

from . import _toolchain
from ._cache import cache_folder, failure_record, find, import_library, is_whole, library_for
from ._targets import MAIN, TABLE, Target

__all__ = ["TABLE", "cache_folder", "failure_record", "find", "import_library", "load", "source_folder"]


def source_folder() -> Path:
    """Inside the package when it is installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


def load(sources: Path, target: Target = MAIN) -> ModuleType:
    """Raises an ImportError that names the cause and the cure."""
    _toolchain.check_supported()
    return import_library(find(sources, target) or _make(sources, target), target)


def _make(sources: Path, target: Target) -> Path:
    from . import _attempts

    library = library_for(sources, target)
    damaged = [path for path in library.parent.glob("*.so") if not is_whole(path)]
    if _toolchain.compiler_identity() is None:
        cause = (
            f"could not load its compiled library: {damaged[0]} is cut short or damaged. Copy it "
            "anew, or give it a compiler, and it compiles again. It"
            if damaged
            else f"compiles {target.subject} {target.occasion}, and"
        )
        raise ImportError(
            f"torch_ipcrc {cause} found no C++ compiler `{_toolchain.compiler_command()}`. "
            f"{_toolchain.GET_A_COMPILER}"
        )
    if library in damaged:
        say(f"{library} is cut short or damaged, so it compiles again.")
    _attempts.compile_once(target, sources, library)
    return library
