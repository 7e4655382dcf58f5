"""Compiles ``csrc/`` once for each set of sources, torch, Python and compiler, and loads it."""

import contextlib
import fcntl
import hashlib
import importlib.machinery
import importlib.util
import logging
import os
import shlex
import shutil
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from . import _toolchain
from ._settings import settings

MODULE_NAME = "torch_ipcrc_native"
# Parsing headers is most of a compile, so the files under each group of folders, and under no
# earlier one, are compiled as one. The slowest come first: the bindings need pybind11 and ATen.
UNITS = {
    "bindings": ("torch/python/",),
    "ipc": ("ipc/",),
    "torch": ("torch/",),
    "heap": ("heap/", "memory/"),
    "driver": ("driver/", "os/"),
    "runtime": ("",),
}
CUDA_ONLY = ("cuda_*", "torch/allocator/*")


def source_folder() -> Path:
    """Inside the package when it is installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


def cache_folder() -> Path:
    """Where PyTorch keeps other compiled extensions."""
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_extensions"
    )
    return Path(root, "torch_ipcrc").absolute()


def find(sources: Path) -> Path | None:
    """The library that an import would load with no compile."""
    library = _library_for(sources)
    if _is_whole(library):
        return library
    # An image may have been built with a compiler, and shipped without it or with another.
    if _toolchain.compiler_identity() is None or not os.access(library.parent, os.W_OK):
        return min(filter(_is_whole, library.parent.glob("*.so")), default=None)
    return None


def load(sources: Path) -> ModuleType:
    _toolchain.check_supported()
    if found := find(sources):
        return import_library(found)
    library = _library_for(sources)
    damaged = [path for path in library.parent.glob("*.so") if not _is_whole(path)]
    if _toolchain.compiler_identity() is None:
        cause = (
            f"could not load its compiled library: {damaged[0]} is cut short or damaged. Copy it "
            "anew, or give it a compiler, and it compiles again. It"
            if damaged
            else "compiles itself at first import, and"
        )
        raise ImportError(
            f"torch_ipcrc {cause} found no C++ compiler `{_toolchain.compiler_command()}`. "
            f"{_toolchain.GET_A_COMPILER}"
        )
    if library in damaged:
        _say(f"{library} is cut short or damaged, so it compiles again.")
    with _only_builder(library.parent) as scratch:
        if _is_whole(library):
            return import_library(library)
        return _compile(sources, scratch, library)


def run() -> None:
    """``python -m torch_ipcrc build``. The package's import has done the work."""
    print(find(source_folder()))


def _is_whole(library: Path) -> bool:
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


def _library_for(sources: Path) -> Path:
    compiler = hashlib.sha256(os.fsencode(_toolchain.compiler_identity() or "")).hexdigest()
    return cache_folder() / _key(sources) / f"{compiler[:12]}.so"


def _files(sources: Path, pattern: str) -> list[str]:
    return [path.relative_to(sources).as_posix() for path in sources.rglob(pattern)]


def _key(sources: Path) -> str:
    digest = hashlib.sha256(Path(__file__).read_bytes())
    abi = importlib.machinery.EXTENSION_SUFFIXES[0]
    builds = (torch.__version__, torch.version.git_version, torch.version.cuda, abi)
    digest.update(repr((builds, settings().cxxflags)).encode())
    for name in sorted([*_files(sources, "*.h"), *_files(sources, "*.cpp")]):
        digest.update(f"\0{name}\0".encode() + (sources / name).read_bytes())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}"


def _say(text: str) -> None:
    # In one write, since several processes may share the terminal.
    print(f"torch_ipcrc: {text}\n", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _only_builder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, while no other process builds in ``folder``.

    The kernel drops a flock when its process dies. PyTorch's own lock is a file, which would
    outlive a killed build and hang every later one. So would that build's compilers go on writing,
    which is why each attempt has a folder of its own.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "flock").open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _say("waiting for another process to finish the compile")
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


def _write_units(sources: Path, scratch: Path) -> list[Path]:
    skipped = () if torch.version.cuda else CUDA_ONLY
    left = {name for name in _files(sources, "*.cpp") if not any(map(Path(name).match, skipped))}
    units = []
    for unit, folders in UNITS.items():
        if names := sorted(name for name in left if name.startswith(folders)):
            left.difference_update(names)
            units.append(scratch / f"{unit}.cpp")
            units[-1].write_text("".join(f'#include "{name}"\n' for name in names))
    return units


def _flags() -> tuple[list[str], list[str]]:
    compile_flags = ["-std=c++20", "-O3", "-fno-plt", "-fvisibility=hidden", "-Wall", "-Wextra"]
    link_flags = ["-pthread", "-ldl"]
    if torch.version.cuda:
        compile_flags.append("-DIPCRC_WITH_CUDA")
        compile_flags += [f"-isystem{folder}" for folder in _toolchain.cuda_include_folders()]
        link_flags += ["-lc10_cuda", "-ltorch_cuda", _toolchain.cuda_runtime_library()]
    compile_flags += settings().cxxflags
    return [shlex.quote(flag) for flag in compile_flags], [shlex.quote(flag) for flag in link_flags]


def _compile(sources: Path, scratch: Path, library: Path) -> ModuleType:
    _toolchain.check_python_headers()
    ninja_folder = _toolchain.ninja_folder()
    compile_flags, link_flags = _flags()
    units = _write_units(sources, scratch)
    _say(f"compiling for torch {torch.__version__}. This happens once, and takes about a minute.")
    began = time.monotonic()
    with _progress(scratch, len(units)), _also_on_path(ninja_folder):
        try:
            # with_cuda=True would ask for a toolkit and a GPU, and we need neither.
            module = _cpp_extension().load(
                MODULE_NAME,
                [str(unit) for unit in units],
                extra_cflags=compile_flags,
                extra_ldflags=link_flags,
                extra_include_paths=[str(sources)],
                build_directory=str(scratch),
                with_cuda=False,
            )
        except Exception as error:
            raise ImportError(
                f"torch_ipcrc did not compile with `{_toolchain.compiler_command()}`; its output "
                f"is above. Check that {scratch.parent} has free space. {_toolchain.GET_A_COMPILER}"
            ) from error
    with open(module.__file__, "rb") as built:
        os.fsync(built.fileno())
    os.replace(module.__file__, library)
    _say(f"compiled in {time.monotonic() - began:.0f} s, and kept in {library.parent}")
    assert isinstance(module, ModuleType)
    return module


def _cpp_extension() -> ModuleType:
    """Imported late, as it is slow, and quietly, as it warns of a toolkit that we don't use."""
    log = logging.getLogger("torch.utils.cpp_extension")
    was_disabled, log.disabled = log.disabled, True
    try:
        return importlib.import_module(log.name)
    finally:
        log.disabled = was_disabled


@contextlib.contextmanager
def _progress(scratch: Path, total: int) -> Iterator[None]:
    finished = threading.Event()

    def watch() -> None:
        shown, last = 0, False
        while not last:
            last = finished.wait(0.25)
            done = len(list(scratch.glob("*.o")))
            if done > shown:
                _say(f"[{done}/{total}] files")
                shown = done

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


@contextlib.contextmanager
def _also_on_path(folder: str) -> Iterator[None]:
    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([before, folder])
    try:
        yield
    finally:
        os.environ["PATH"] = before


def import_library(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE_NAME, library)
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
