"""Where compiled libraries are kept, and which of them fits this process."""

import hashlib
import importlib.machinery
import importlib.util
import os
import struct
from pathlib import Path
from types import ModuleType

import torch

from .._settings import settings
from . import _toolchain
from ._targets import MAIN, Target

# The modules of this folder that choose the compile's files and flags.
_RECIPE = "_compile.py", "_targets.py", "_toolchain.py"


def cache_folder() -> Path:
    """Where PyTorch keeps other compiled extensions."""
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_extensions"
    )
    return Path(root, "torch_ipcrc").absolute()


def source_names(sources: Path, target: Target) -> list[str]:
    """The C++ files and headers at any depth, by their paths from ``sources``, in order."""
    start = len(os.path.join(sources, ""))
    found = (
        os.path.join(folder, name)[start:]
        for folder, _, names in os.walk(sources)
        for name in names
        if name.endswith((".cpp", ".h"))
    )
    return sorted(
        name
        for name in found
        if name.startswith(target.folders) and not name.startswith(target.without)
    )


def library_for(sources: Path, target: Target = MAIN) -> Path:
    """Where a compile with the current compiler puts its library."""
    compiler = hashlib.sha256(os.fsencode(_toolchain.compiler_identity() or "")).hexdigest()
    return cache_folder() / _key(sources, target) / f"{compiler[:12]}.so"


def failure_record(sources: Path, target: Target = MAIN) -> Path:
    """Where a compile that has failed leaves its output."""
    return library_for(sources, target).with_suffix(".failed")


def _key(sources: Path, target: Target) -> str:
    abi = importlib.machinery.EXTENSION_SUFFIXES[0]
    builds = (torch.__version__, torch.version.git_version, torch.version.cuda, abi)
    digest = hashlib.sha256(repr((target.module, builds, settings().cxxflags)).encode())
    for folder, names in (Path(__file__).parent, _RECIPE), (sources, source_names(sources, target)):
        for name in names:
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(f"\0{name}\0".encode() + file.read())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}"


def find(sources: Path, target: Target = MAIN) -> Path | None:
    """The library that an import would load with no compile."""
    library = library_for(sources, target)
    if is_whole(library):
        return library
    # An image may have been built with a compiler, and shipped without it or with another.
    if _toolchain.compiler_identity() is None or not os.access(library.parent, os.W_OK):
        return min(filter(is_whole, library.parent.glob("*.so")), default=None)
    return None


def is_whole(library: Path) -> bool:
    """The loader maps a library without looking at its size, and a missing page is a SIGBUS.

    A linker writes the table of sections last in the file. A copy that was interrupted lacks it, or
    has zeros in its place.
    """
    try:
        with library.open("rb") as file:
            magic, table_at, entry_size, entries = struct.unpack("=4s36xQ10xHH", file.read(62))
            file.seek(table_at + entry_size * (entries - 1))
            last_entry = file.read(entry_size)
    except (OSError, ValueError, struct.error):
        return False
    return magic == b"\x7fELF" and len(last_entry) == entry_size and any(last_entry)


def import_library(library: Path, target: Target = MAIN) -> ModuleType:
    spec = importlib.util.spec_from_file_location(target.module, library)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise ImportError(
            f"torch_ipcrc could not load its compiled library ({error}). "
            f"Delete {library.parent}, and it compiles again."
        ) from None
    return module
