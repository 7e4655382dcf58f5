"""Compiles the stand-in once for each set of sources and headers. As a script, prints its path."""

import fcntl
import hashlib
import shlex
import subprocess
from pathlib import Path

import torch

from torch_ipcrc import _build
from torch_ipcrc._build import _toolchain

SOURCES = Path(__file__).resolve().parent
FLAGS = ["-std=c++20", "-Og", "-Wall", "-Wextra", "-Werror", "-fPIC", "-shared", "-pthread"]
# Its calls to its own functions must not reach a hook that is preloaded in front of it.
FLAGS += ["-Wl,-Bsymbolic", f"-Wl,--version-script={SOURCES / 'exports.map'}"]


def library():
    """The file to put in LD_PRELOAD."""
    digest = hashlib.sha256(repr((torch.version.cuda, _toolchain.compiler_identity())).encode())
    for path in sorted(SOURCES.glob("*.*")):
        digest.update(path.read_bytes())
    folder = _build.cache_folder().with_name("torch_ipcrc_standin") / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    cuda, nvml = folder / "libcuda.so.1", folder / "libnvidia-ml.so.1"
    with (folder / "flock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not cuda.exists():
            _compile(nvml, [SOURCES / "nvml.cpp"])
            # Once NVML is loaded as a dependency, a dlopen of its name finds it.
            rest = sorted(set(SOURCES.glob("*.cpp")) - {SOURCES / "nvml.cpp"})
            _compile(cuda, rest, "-Wl,--no-as-needed,-rpath,$ORIGIN", nvml, "-ldl")
    return cuda


def _compile(target, files, *link_flags):
    # As one unit, since parsing the headers is most of the work.
    unit, unfinished = target.with_suffix(".cpp"), target.with_suffix(".unfinished")
    unit.write_text("".join(f'#include "{file}"\n' for file in files))
    command = [*shlex.split(_toolchain.compiler_command()), *FLAGS, f"-Wl,-soname,{target.name}"]
    command += [f"-isystem{folder}" for folder in _toolchain.cuda_include_folders()]
    subprocess.run([*command, unit, "-o", unfinished, *link_flags], check=True)
    unfinished.replace(target)


if __name__ == "__main__":
    print(library())
