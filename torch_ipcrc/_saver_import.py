"""Notices torch_memory_saver's import, which has no entry point. Every process runs this."""

import contextlib
import ctypes
import functools
import importlib
import sys

SAVER = "torch_memory_saver"


def saver_is_preloaded() -> bool:
    return hasattr(ctypes.CDLL(None), "tms_pause")


@functools.cache
def watch_for_memory_saver() -> None:
    watcher = _Watcher()
    watcher.look()
    if watcher.found:
        return
    sys.meta_path.insert(0, watcher)
    if saver_is_preloaded():
        # Who is in charge must be settled before CUDA starts. If the package can't be had, the
        # allocator stands aside for its library then, and says so.
        with contextlib.suppress(Exception):
            importlib.import_module(SAVER)


class _Watcher:
    """Finds no module. It looks each time that the package imports one of its own.

    The package does that once more after its classes are defined. So this also works when its own
    ``import torch`` is what imports us, and it is too late to wrap its loader.
    """

    found = False

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if not self.found and name.startswith(f"{SAVER}."):
            self.look()

    def look(self) -> None:
        module = sys.modules.get(f"{SAVER}.entrypoint")
        if module is not None and hasattr(module, "_TorchMemorySaverImpl"):
            self.found = True
            from .integrations import memory_saver

            memory_saver.take_over(module)
