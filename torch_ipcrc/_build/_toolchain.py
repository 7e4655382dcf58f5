"""Finds what the compile needs, or says how to get it."""

import importlib.util
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from .._compat import _versions

GET_A_COMPILER = (
    "Install g++ 11 or later (`apt install g++`, `dnf install gcc-c++`), "
    "or set CXX to a C++20 compiler."
)


def check_supported() -> None:
    if sys.platform != "linux":
        raise ImportError(f"torch_ipcrc needs Linux, and this is {sys.platform}. Run it on Linux.")
    if torch.version.hip is not None:
        raise ImportError(
            "torch_ipcrc does not support ROCm. Install a CUDA or CPU build of torch."
        )
    if _versions.release() < _versions.OLDEST:
        oldest = _versions.spell(_versions.OLDEST)
        raise ImportError(
            f"torch_ipcrc needs torch {oldest} or later, and this is {torch.__version__}. "
            "Run `pip install --upgrade torch`."
        )


def compiler_command() -> str:
    """The one that ``torch.utils.cpp_extension`` runs."""
    return os.environ.get("CXX", "c++")


def compiler_identity() -> str | None:
    """Changes when the compiler does, and is found without running it. None if there is none."""
    words = shlex.split(compiler_command())
    found = shutil.which(words[0]) if words else None
    if found is None:
        return None
    path = Path(found).resolve()
    return f"{path} {words[1:]} {path.stat().st_size} {int(path.stat().st_mtime)}"


def ninja_folder() -> str:
    """pip puts ninja beside Python, which is on PATH only in an activated environment."""
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    if importlib.util.find_spec("ninja") is not None:
        folders.append(getattr(importlib.import_module("ninja"), "BIN_DIR", ""))
    found = shutil.which("ninja", path=os.pathsep.join(filter(None, folders)))
    if found is None:
        raise ImportError("torch_ipcrc needs ninja to compile itself. Run `pip install ninja`.")
    return os.path.dirname(found)


def check_python_headers() -> None:
    if not Path(sysconfig.get_path("include", scheme="posix_prefix"), "Python.h").exists():
        raise ImportError(
            "torch_ipcrc needs Python's C headers to compile itself. "
            "Install them (`apt install python3-dev`, `dnf install python3-devel`)."
        )


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _cuda_header_folders(major: str) -> list[Path]:
    """Best first: pip's are the ones that torch was built with, and CUDA_HOME is often wrong."""
    folders = [
        nvidia / part / "include"
        for nvidia in _package_folders("nvidia")
        for part in (f"cu{major}", "cuda_runtime", "cuda_nvcc")
    ]
    folders += [triton / "backends/nvidia/include" for triton in _package_folders("triton")]
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), sys.prefix]
    for toolkit in filter(
        None, [*toolkits, f"/usr/local/cuda-{torch.version.cuda}", "/usr/local/cuda"]
    ):
        folders += [Path(toolkit, "include"), *Path(toolkit).glob("targets/*/include")]
    return folders


def _has_runtime_headers(folder: Path, major: str) -> bool:
    header = folder / "cuda_runtime_api.h"
    if not header.exists() or not (folder / "cuda.h").exists():
        return False
    version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", header.read_text(errors="replace"))
    return version is not None and int(version[1]) // 1000 == int(major)


def cuda_include_folders() -> list[Path]:
    """The runtime's headers, and ``crt/``, which they include and pip's runtime package lacks."""
    major = str(torch.version.cuda).split(".")[0]
    folders = _cuda_header_folders(major)
    runtime = next((folder for folder in folders if _has_runtime_headers(folder, major)), None)
    crt = next((folder for folder in folders if (folder / "crt/host_defines.h").exists()), None)
    if runtime is None or crt is None:
        packages = (
            "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12"
            if major == "12"
            else f"'nvidia-cuda-runtime=={major}.*' 'nvidia-cuda-crt=={major}.*'"
        )
        raise ImportError(
            f"torch_ipcrc needs the headers of CUDA {major} to compile itself, though not nvcc. "
            f"Run `pip install {packages}`, or set CUDA_HOME to a toolkit of that version."
        )
    return list(dict.fromkeys([runtime, crt]))


def loaded_library(name: str) -> str | None:
    """The path of a shared library that this process has loaded. ``name`` is a pattern."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    loaded = re.search(rf" (/.*/{name}\.so[.\d]*)$", maps, re.MULTILINE)
    return loaded[1] if loaded else None


def cuda_runtime_library() -> str:
    """The libcudart that torch has loaded. Linking another would put two runtimes in a process."""
    loaded = loaded_library(r"libcudart[-\w]*")
    if loaded is None:
        raise ImportError(
            "torch_ipcrc needs a build of torch that loads libcudart as a shared library. "
            "Install one with `pip install torch`."
        )
    return loaded
