"""The compile itself: its files, its flags, and the report of its progress."""

import contextlib
import importlib
import logging
import os
import shlex
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from _torch_ipcrc_entry import say

from .._settings import settings
from . import _toolchain
from ._cache import source_names
from ._targets import Target

CUDA_ONLY = ("cuda_*", "torch/allocator/*")


class CompileError(Exception):
    """Its text is the output of the compiler, the linker or the loader."""


class Recipe(NamedTuple):
    compile_flags: list[str]
    link_flags: list[str]
    ninja_folder: str

    @classmethod
    def for_this_machine(cls, target: Target) -> "Recipe":
        """Raises an ImportError if a tool or a header is missing."""
        _toolchain.check_python_headers()
        compile_flags = ["-std=c++20", "-O3", "-fno-plt", "-fvisibility=hidden", "-Wall", "-Wextra"]
        # PyTorch renames an extension at its second compile in a process, and later imports could
        # then not load it.
        compile_flags += ["-UTORCH_EXTENSION_NAME", f"-DTORCH_EXTENSION_NAME={target.module}"]
        link_flags = ["-pthread", "-ldl"]
        if torch.version.cuda and target.uses_torch:
            compile_flags.append("-DIPCRC_WITH_CUDA")
            compile_flags += [f"-isystem{folder}" for folder in _toolchain.cuda_include_folders()]
            link_flags += ["-lc10_cuda", "-ltorch_cuda", _toolchain.cuda_runtime_library()]
        return cls([*compile_flags, *settings().cxxflags], link_flags, _toolchain.ninja_folder())


def run(recipe: Recipe, target: Target, sources: Path, scratch: Path, library: Path) -> None:
    """Compiles in ``scratch``, and moves the result to ``library`` once it is known to load."""
    units = _write_units(target, sources, scratch)
    what = f"for torch {torch.__version__}" if target.uses_torch else target.subject
    say(f"compiling {what}. This happens once, and takes {target.duration}.")
    began = time.monotonic()
    with _progress(scratch, len(units)), _also_on_path(recipe.ninja_folder):
        try:
            # with_cuda=True would ask for a toolkit and a GPU, and we need neither.
            _cpp_extension().load(
                target.module,
                [str(unit) for unit in units],
                extra_cflags=list(map(shlex.quote, recipe.compile_flags)),
                extra_ldflags=list(map(shlex.quote, recipe.link_flags)),
                extra_include_paths=[str(sources)],
                build_directory=str(scratch),
                with_cuda=False,
                is_python_module=False,
            )
        except Exception as error:
            # The loader's own words are in the cause. That of a failed ninja says nothing more.
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
            raise CompileError(str(cause)) from None
    [built] = scratch.glob("*.so")
    with built.open("rb") as file:
        os.fsync(file.fileno())
    built.replace(library)
    say(f"compiled in {time.monotonic() - began:.0f} s, and kept in {library.parent}")


def _write_units(target: Target, sources: Path, scratch: Path) -> list[Path]:
    skipped = () if torch.version.cuda else CUDA_ONLY
    files = (name for name in source_names(sources, target) if name.endswith(".cpp"))
    left = {name for name in files if not any(map(Path(name).match, skipped))}
    units = []
    for unit, prefixes in target.units.items():
        if names := sorted(name for name in left if name.startswith(prefixes)):
            left.difference_update(names)
            units.append(scratch / f"{unit}.cpp")
            units[-1].write_text("".join(f'#include "{name}"\n' for name in names))
    return units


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
                say(f"[{done}/{total}] files")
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
