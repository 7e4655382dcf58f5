"""``python -m torch_ipcrc doctor``. It compiles nothing of ours, and creates no CUDA context."""

import ctypes
import importlib.metadata
import mmap
import os
import platform
import resource
import shlex
import subprocess
from collections.abc import Callable, Iterator

import torch

from _torch_ipcrc_entry import is_enabled

from .. import _build, _settings
from .._build import _toolchain
from .._compat import _all, _needed, _versions

# The verdicts: it works; it works, with a loss that the line names; it does not work.
OK, NOTE, FIX = "ok", "note", "FIX"
Finding = tuple[str, str]

# Constants of cuda.h: mapped memory, its export as a descriptor, and streams' 64-bit stores.
_NEEDED_ATTRIBUTES = 102, 103, 122
_NO_DEVICE, _STUB_LIBRARY = 100, 34
# Constants of Linux that some builds of Python lack.
_MADV_COLLAPSE, _PIDFD_OPEN = 25, 434
_HUGE_PAGE = 2**21
_NEEDS_CXX20 = (
    "#include <algorithm>\n#include <bit>\n"
    "int one = std::ranges::max({1, std::bit_cast<int>(0.f)});"
)


def _check_settings() -> Finding:
    _settings.parse(os.environ)
    given = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_settings.PREFIX)]
    return OK, " ".join(given) or "all have their defaults"


def _check_torch() -> Finding:
    _toolchain.check_supported()
    tried = _versions.is_tried()
    text = f"{torch.__version__}, on Python {platform.python_version()}. " + (
        f"Torch {_versions.spell(_versions.release())} has been tried with this package."
        if tried
        else "It has not been tried with this package, and is used if it passes the checks below."
    )
    if torch.version.cuda is None:
        return NOTE, f"{text} It is built without CUDA, so only CPU tensors can be shared."
    return OK if tried else NOTE, text


def _check_compiler() -> Finding:
    try:
        return OK, _try_toolchain()
    except ImportError as error:
        if _build.find(_build.source_folder()) is None:
            raise
        return NOTE, f"{error} None of that is needed while the compiled library is there."


def _try_toolchain() -> str:
    name = _toolchain.compiler_command()
    if _toolchain.compiler_identity() is None:
        raise ImportError(f"there is no `{name}`. {_toolchain.GET_A_COMPILER}")
    trial = [*shlex.split(name), "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(trial, input=_NEEDS_CXX20, capture_output=True, text=True).returncode != 0:
        raise ImportError(f"`{name}` does not compile C++20. {_toolchain.GET_A_COMPILER}")
    _toolchain.ninja_folder()
    _toolchain.check_python_headers()
    if torch.version.cuda:
        _toolchain.cuda_include_folders()
    version = subprocess.run([*shlex.split(name), "--version"], capture_output=True, text=True)
    return version.stdout.partition("\n")[0]


def _check_library() -> Finding:
    if library := _build.find(_build.source_folder()):
        _build.import_library(library)
        return OK, str(library)
    cache = _build.cache_folder()
    existing = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return FIX, f"{cache} can't be written. Set TORCH_EXTENSIONS_DIR to a folder that can."
    if (record := _build.failure_record(_build.source_folder())).exists():
        return FIX, (
            f"the last compile failed, and its output is in {record}. "
            "`python -m torch_ipcrc build` tries again."
        )
    return NOTE, "not compiled yet. The first import does it, or `python -m torch_ipcrc build`."


def _check_entry_point() -> Finding:
    points = importlib.metadata.entry_points(group="torch.backends")
    if "torch_ipcrc" not in points.names:
        cause = "the package is not installed. Run `pip install .` in its clone"
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        cause = "TORCH_DEVICE_BACKEND_AUTOLOAD is off. Unset it"
    else:
        return OK, "TORCH_IPCRC_ENABLE=1 switches it on, with no import"
    return FIX if is_enabled() else NOTE, f"TORCH_IPCRC_ENABLE has no effect, because {cause}."


def _libcuda() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _check_driver() -> Finding:
    cuda, version = _libcuda(), ctypes.c_int()
    if cuda is None or cuda.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return NOTE, "no NVIDIA driver. Install one, or start the container with `--gpus all`."
    major, minor = divmod(version.value // 10, 100)
    needed = max(int((torch.version.cuda or "0").split(".")[0]), 12)
    if major < needed:
        return FIX, f"it is for CUDA {major}.{minor}. Install one for CUDA {needed} or later."
    return OK, f"for CUDA {major}.{minor}"


def _check_gpus() -> Finding:
    cuda, count = _libcuda(), ctypes.c_int()
    if cuda is None or (result := cuda.cuInit(0)) in (_NO_DEVICE, _STUB_LIBRARY):
        return NOTE, "none is visible, so only CPU tensors can be shared."
    if result != 0 or (result := cuda.cuDeviceGetCount(ctypes.byref(count))) != 0:
        return FIX, f"the driver does not start (CUDA error {result}). See what nvidia-smi says."
    names = []
    for index in range(count.value):
        device, has, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        names.append(f"{index}: {name.value.decode(errors='replace')}")
        for attribute in _NEEDED_ATTRIBUTES:
            if cuda.cuDeviceGetAttribute(ctypes.byref(has), attribute, device) or not has.value:
                return FIX, f"{names[-1]} can't share mapped memory. Use another GPU."
    return OK, "; ".join(names)


def _check_huge_pages() -> Finding:
    """Asks for a huge page as the pinned allocator does."""
    with mmap.mmap(-1, 2 * _HUGE_PAGE) as memory:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    size, both = ctypes.c_size_t(_HUGE_PAGE), mmap.PROT_READ | mmap.PROT_WRITE
    # It must be mapped at a multiple of its size, and those addresses have just been free.
    hint, flags = ctypes.c_void_p(start + -start % _HUGE_PAGE), mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    page = ctypes.c_void_p(libc.mmap(hint, size, both, flags, -1, ctypes.c_long(0)))
    if page.value == ctypes.c_void_p(-1).value:
        raise OSError("no shared memory can be mapped. Raise `ulimit -v`.")
    ctypes.memset(page, 1, 1)
    huge = libc.madvise(page, size, _MADV_COLLAPSE) == 0
    libc.munmap(page, size)
    if huge:
        return OK, "pinned memory gets them"
    return NOTE, (
        "none, so pinning is slower. They need Linux 6.1 or later, and anything but `deny` in "
        "/sys/kernel/mm/transparent_hugepage/shmem_enabled."
    )


def _check_pidfds() -> Finding:
    try:
        os.close(ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0))
    except OSError:
        return NOTE, (
            "none, so a killed holder in another container keeps its memory for 5 s. They need "
            "Linux 5.3 or later, and no gVisor."
        )
    return OK, "a killed holder's memory comes back at once"


def _check_limits() -> Finding:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
    if 0 <= files < 1024:
        return FIX, f"only {files} files can be open. Run `ulimit -n 1024`, or more."
    if addresses != resource.RLIM_INFINITY:
        return NOTE, (
            f"addresses are limited to {addresses >> 20:,} MiB, and pools reserve far more of "
            "them than they use. Run `ulimit -v unlimited` if memory runs out early."
        )
    return OK, f"{files:,} open files, and any number of addresses"


def _check_lmdb() -> Finding:
    try:
        version = importlib.metadata.version("lmdb")
    except importlib.metadata.PackageNotFoundError:
        return NOTE, "not installed, so there is no KVTensor. Run `pip install lmdb`."
    if _build.find(_build.source_folder(), _build.TABLE):
        return OK, f"{version}, and KVTensor is compiled"
    if _toolchain.compiler_identity() is None:
        return NOTE, (
            f"{version}, but KVTensor is not compiled, and there is no compiler. Run "
            "`python -m torch_ipcrc build` where there is one."
        )
    return OK, f"{version}. KVTensor compiles at its first use"


_CHECKS: dict[str, Callable[[], Finding]] = {
    "settings": _check_settings,
    "torch": _check_torch,
    "compiler": _check_compiler,
    "library": _check_library,
    "entry point": _check_entry_point,
    "driver": _check_driver,
    "GPU": _check_gpus,
    "huge pages": _check_huge_pages,
    "pidfds": _check_pidfds,
    "limits": _check_limits,
    "lmdb": _check_lmdb,
}


# By distribution: the name, and the gist of its part of docs/frameworks.md.
_FRAMEWORKS = {
    "vllm": ("vLLM", "With TORCH_IPCRC_ENABLE=1, its sleep mode runs on regions."),
    "sglang": (
        "SGLang",
        "Its older custom all-reduce, which is not the default, needs classic memory.",
    ),
    "verl": ("verl", "Give TORCH_IPCRC_ENABLE=1 to every Ray worker."),
    "slime": ("slime", "Give TORCH_IPCRC_ENABLE=1 to every Ray worker."),
    "megatron-core": ("Megatron", "Give TORCH_IPCRC_ENABLE=1 to every rank."),
    "lmcache": ("LMCache", "Its server needs this package too."),
    "ray": ("Ray", "Its workers get TORCH_IPCRC_ENABLE=1 from runtime_env, or from `ray start`."),
    "torch_memory_saver": (
        "torch_memory_saver",
        "Its regions become ours, unless TORCH_IPCRC_MEMORY_SAVER=0.",
    ),
}


def _vllm_plug_in_obstacle() -> str | None:
    allowed = os.environ.get("VLLM_PLUGINS")
    if "torch_ipcrc" not in importlib.metadata.entry_points(group="vllm.general_plugins").names:
        return "our plug-in is not installed. Run `pip install .` in the clone"
    if allowed is not None and "torch_ipcrc" not in allowed.split(","):
        return "VLLM_PLUGINS leaves our plug-in out. Add torch_ipcrc to it"
    return None


def _frameworks() -> Iterator[Finding]:
    """Imports none of them, which would take long and might start CUDA."""
    for distribution, (name, advice) in _FRAMEWORKS.items():
        try:
            found = f"{name} {importlib.metadata.version(distribution)}"
        except importlib.metadata.PackageNotFoundError:
            continue
        if distribution == "vllm" and (obstacle := _vllm_plug_in_obstacle()):
            yield NOTE, f"{found}. Its sleep mode keeps its own allocator, because {obstacle}."
        else:
            yield OK, f"{found}. {advice}"


def _compat_finding(what: str, loss: str, failure: str | None, needed: bool) -> Finding:
    if failure is None:
        return OK, what
    return FIX if needed else NOTE, f"{what}: {failure}. So {loss}. {_versions.CURE}"


def _compiled_checks() -> Iterator[Finding]:
    try:
        library = _build.find(_build.source_folder())
        native = library and _build.import_library(library)
    except (ImportError, OSError, ValueError):
        # The line about the settings or the library has said why.
        native = None
    if not native:
        yield NOTE, "not checked, since the compiled library is not there or does not load."
        return
    obstacle = native.install_obstacle()
    for what, loss, failure in native.compat_checks():
        yield _compat_finding(what, loss, failure, needed=failure == obstacle)


def _findings() -> Iterator[tuple[str, Finding]]:
    for name, check in _CHECKS.items():
        try:
            yield name, check()
        except (ImportError, OSError, ValueError) as error:
            yield name, (FIX, str(error))
    for finding in _frameworks():
        yield "framework", finding
    for one in _all.checks():
        needed = one in _needed.CHECKS
        yield "Python check", _compat_finding(one.what, one.loss, one.failure, needed)
    for finding in _compiled_checks():
        yield "C++ check", finding


def run() -> int:
    """Returns the exit status."""
    faults = set()
    for name, (verdict, text) in _findings():
        if text in faults:
            verdict, text = NOTE, "not checked, because of the fault above."
        if verdict == FIX:
            faults.add(text)
        print(f"{verdict:5}{name:13}{text}")
    print(f"\n{len(faults)} to fix." if faults else "\nNothing to fix.")
    return int(bool(faults))
