"""Runs programs that are written for torch_memory_saver on our regions: ``docs/memory_saver.md``.

The real package stays in place, and its library still has whatever comes from ``cudaMalloc``. Its
Python layer tells that library each thread's tag and backup, and when to pause. We follow those
calls, and leave out the ``MemPool`` that would lead a region's tensors to the library.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from _torch_ipcrc_entry import say

from .. import _native, _sleep, cublas
from .._compat._cuda_start import when_cuda_starts
from .._saver_import import SAVER, saver_is_preloaded
from .._settings import settings

# A tag of ours, and whether its contents are kept.
_Target = tuple[str, bool]

_OPTIONS_THAT_WE_OFFER = {"tag", "enable_cpu_backup", "cpu_backup_backend"}
# The library has a function tms_set_NAME for each, and these values for a new thread.
_initial: dict[str, Any] = {"current_tag": b"default"}
_VARIABLES = {
    "interesting_region": "TMS_INIT_ENABLE",
    "enable_cpu_backup": "TMS_INIT_ENABLE_CPU_BACKUP",
    "enable_disk_backup": "TMS_INIT_ENABLE_DISK_BACKUP",
}
# Where a thread allocates outside every region, under TMS_INIT_ENABLE.
_whole_process: _Target | None = None
_targets: set[_Target] = set()
# Whether the last resume left the backups in place.
_retained = False


def take_over(entrypoint: ModuleType) -> None:
    """Changes nothing if the real package must do all the work."""
    _read_variables()
    if obstacle := _obstacle(entrypoint):
        say(f"{SAVER} keeps its own regions, because {obstacle}.")
        return
    _native.accept_memory_saver_hook()
    if not _native.is_installed():
        return
    _extend_to_process()
    when_cuda_starts(_read_variables_again)

    initialize = entrypoint.TorchMemorySaver._ensure_initialized

    @functools.wraps(initialize)
    def initialize_and_adopt(saver: Any) -> None:
        initialize(saver)
        _adopt(saver._impl)

    entrypoint.TorchMemorySaver._ensure_initialized = initialize_and_adopt
    singleton = getattr(sys.modules.get(SAVER), SAVER, None)
    if implementation := getattr(singleton, "_impl", None):
        _adopt(implementation)


def _read_variables() -> None:
    for name, variable in _VARIABLES.items():
        is_set = os.environ.get(variable) in ("1", "true", "TRUE", "yes", "YES")
        _initial[name] = is_set or _initial.get(name, False)


def _is_whole() -> bool:
    return bool(_initial["interesting_region"]) and saver_is_preloaded()


@functools.cache
def _read_variables_again() -> None:
    """The library reads them at its first call or allocation, so a script may set them late."""
    _read_variables()
    _extend_to_process()


def _extend_to_process() -> None:
    global _whole_process
    if _is_whole():
        _whole_process = SAVER, _initial["enable_cpu_backup"] or _initial["enable_disk_backup"]
        with _region(_whole_process):
            _native.share_graph_pools_of_region()
            _native.extend_region_to_process()


def _obstacle(entrypoint: ModuleType) -> str | None:
    if not _is_known(entrypoint):
        return "its interface is not that of 0.0.9 or 0.0.10"
    if _is_whole() and _initial["enable_disk_backup"]:
        return "TMS_INIT_ENABLE_DISK_BACKUP asks for a backup on disk, which ours don't have"
    if settings().fixed_segments:
        return "fixed segments may be registered with NCCL, and ours then stay awake"
    return None


def _is_known(entrypoint: ModuleType) -> bool:
    """Jobs install it from forks and commits, so this goes by its code and not by its version."""

    def uses(function: Any, *names: str) -> bool:
        return set(names) <= set(inspect.unwrap(function).__code__.co_names)

    try:
        implementation, wrapper = entrypoint._TorchMemorySaverImpl, entrypoint.BinaryWrapper
        region, config = implementation.region, implementation._with_region_config
        setters = "tms_set_current_tag", "tms_set_interesting_region", "tms_set_enable_cpu_backup"
        return (
            uses(entrypoint.TorchMemorySaver.region, "_ensure_initialized", "_impl")
            and uses(implementation.__init__, "_hook_mode", "_hook_util", "_binary_wrapper")
            and uses(region, "use_mem_pool", "_with_region_config")
            and {*inspect.signature(region).parameters} <= {*inspect.signature(config).parameters}
            and uses(wrapper.set_config, "cdll", *setters)
            and uses(implementation.pause, "cdll", "tms_pause")
            and uses(implementation.resume, "cdll", "tms_resume")
        )
    except AttributeError:
        return False


def _adopt(implementation: Any) -> None:
    if "region" in vars(implementation):
        return
    _read_variables_again()
    library = implementation._binary_wrapper.cdll
    preload_mode = implementation._hook_mode == "preload"

    def wrap(owner: Any, name: str, wrapper: Callable[..., Any], *arguments: object) -> None:
        if real := getattr(owner, name, None):
            setattr(owner, name, functools.partial(wrapper, real, *arguments))

    for name in _initial:
        wrap(library, f"tms_set_{name}", _set, name, preload_mode)
    wrap(library, "tms_pause", _pause)
    wrap(library, "tms_resume", _resume, library)
    wrap(library, "set_memory_margin_bytes", _set_margin)
    wrap(implementation, "get_cpu_backup", _get_cpu_backup)
    wrap(implementation, "cuda_graph", _capturing)
    wrap(implementation, "region", _inside, implementation._with_region_config, preload_mode)
    if preload_mode:
        # The package counts on a plain MemPool to call cudaMalloc, which ours don't.
        implementation._hook_util.get_allocator = functools.cache(_native.cuda_malloc_allocator)


class _Thread(threading.local):
    """What the library has been told on this thread, and the regions of ours that stand for it."""

    def __init__(self) -> None:
        self.config: dict[str, Any] = {}
        # For each region() or cuda_graph() that it is inside, whether the real package serves it.
        self.is_real: list[bool] = []
        self.entered: dict[_Target, contextlib.AbstractContextManager[None]] = {}

    def target(self, preload_mode: bool) -> _Target | None:
        config = _initial | self.config
        # In the other mode the library sees no allocation outside region().
        if not (preload_mode or self.is_real):
            return _whole_process
        if not config["interesting_region"]:
            # In disable(), a region is covered and not left. Entering it again would put it above
            # those that the program has entered since.
            is_covered = _whole_process or (self.is_real and self.entered)
            return (_sleep.DEFAULT_TAG, True) if is_covered else None
        keep = config["enable_cpu_backup"] or config["enable_disk_backup"]
        return _tag_for(config["current_tag"]), bool(keep)

    def follow(self, preload_mode: bool) -> None:
        """The library has setters and no nesting, so a return to an earlier target is an exit."""
        target = self.target(preload_mode)
        if target is None or target == _whole_process or target in self.entered:
            while self.entered and next(reversed(self.entered)) != target:
                self.entered.popitem()[1].__exit__(None, None, None)
        else:
            self.entered[target] = _region(target)
            self.entered[target].__enter__()
            _native.mark_region_as_savers()


_thread = _Thread()


def _tag_for(tag: bytes) -> str:
    """Its "default" is a region like any other, and ours is what it never pauses."""
    text = tag.decode(errors="backslashreplace")
    if text == "default":
        return SAVER
    if 0 < len(text) <= _sleep.LONGEST_TAG and not text.startswith(SAVER):
        return text
    return f"{SAVER} {hashlib.sha256(tag).hexdigest()[:16]}"


def _region(target: _Target) -> contextlib.AbstractContextManager[None]:
    region = _sleep.region(*target)
    if target[0] != _sleep.DEFAULT_TAG:
        _targets.add(target)
    return region


def _set(real: Callable[[Any], Any], name: str, preload_mode: bool, value: Any) -> Any:
    result = real(value)
    _thread.config[name] = getattr(value, "value", value)
    _thread.follow(preload_mode)
    return result


@contextlib.contextmanager
def _inside(
    real: Callable[..., Any],
    configure: Callable[..., Any],
    preload_mode: bool,
    *arguments: Any,
    **options: Any,
) -> Iterator[None]:
    options = inspect.signature(real).bind(*arguments, **options).arguments
    asked_for = {name for name, value in options.items() if value}
    # An enclosing region of the real package's still leads this thread's tensors to its pool.
    is_real = any(_thread.is_real) or not asked_for <= _OPTIONS_THAT_WE_OFFER
    with _scope(is_real, preload_mode), (real if is_real else configure)(**options):
        yield


@contextlib.contextmanager
def _scope(is_real: bool, preload_mode: bool) -> Iterator[None]:
    _thread.is_real.append(is_real)
    try:
        yield
    finally:
        _thread.is_real.pop()
        _thread.follow(preload_mode)


@contextlib.contextmanager
def _capturing(real: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[None]:
    """With the real package, the graphs of one pool reuse its memory whatever their tags."""
    with _scope(is_real=False, preload_mode=True), real(*arguments, **options):
        _native.share_graph_pools_of_region()
        yield


def _chosen(tag: bytes | None) -> dict[str, bool]:
    """Our tags for a pause of `tag`, and whether each has a backup."""
    tag = getattr(tag, "value", tag)
    wanted = _tag_for(tag) if tag else None
    return {name: keep for name, keep in sorted(_targets) if wanted in (None, name)}


# In these two our half comes first. It may raise and be tried again, and the library's may not.


def _pause(real: Callable[[bytes | None], Any], tag: bytes | None) -> Any:
    if tags := _chosen(tag):
        _sleep.sleep(*tags)
        if _whole_process and SAVER in tags and cublas.workspaces():
            # They are in our default region, which is never paused.
            cublas.clear()
            torch.cuda.empty_cache()
    return real(tag)


def _resume(real: Callable[[bytes | None], Any], library: Any, tag: bytes | None) -> Any:
    global _retained
    if tags := _chosen(tag):
        _sleep.wake(*tags)
        if any(tags.values()):
            _retained = _retains_backups(library)
            if not _retained:
                _sleep.drop_backups()
    return real(tag)


def _retains_backups(library: Any) -> bool:
    if hasattr(library, "tms_get_retain_cpu_backup"):
        return bool(library.tms_get_retain_cpu_backup())
    # 0.0.9 always retains them, and has no way to read one.
    return not hasattr(library, "tms_get_cpu_backup_pointer")


def _set_margin(real: Callable[[int], Any], nbytes: int) -> Any:
    result = real(nbytes)
    _native.set_saver_margin(getattr(nbytes, "value", nbytes))
    return result


def _get_cpu_backup(
    real: Callable[..., Any], x: torch.Tensor, **options: bool
) -> torch.Tensor | None:
    """Its one option, ``zero_copy``, has had another name."""
    if x.is_cuda and x.numel() == 0:
        return torch.empty_like(x, device="cpu")
    asleep = _native.is_asleep(x.untyped_storage()) if x.is_cuda else None
    if asleep is None:
        backup: torch.Tensor | None = real(x, **options)
        return backup
    if asleep:
        backup = _sleep.backup_of(x)
    elif _retained and (storage := _native.retained_backup(x.untyped_storage())) is not None:
        backup = torch.empty(0, dtype=x.dtype, device="cpu")
        backup.set_(storage, x.storage_offset(), x.shape, x.stride())
    else:
        return None
    return backup if any(options.values()) else backup.clone()
