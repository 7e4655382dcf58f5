"""One module for each framework that needs more than our allocator. See ``docs/frameworks.md``.

Each is imported only when its framework is, so this package imports none of them.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[ModuleType], None]
_waiting: dict[str, list[_Action]] = {}


def when_imported(name: str, action: _Action) -> None:
    """Calls ``action(module)`` once that module has been imported, which may be now."""
    if (module := sys.modules.get(name)) is not None:
        return action(module)
    _waiting.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


@functools.cache
def watch_for_vllm() -> None:
    """vLLM's classes need adapting to our memory even where vLLM loads no plug-in."""
    when_imported("vllm", lambda _: importlib.import_module(f"{__name__}.vllm").adapt())


class _Finder:
    """Finds nothing itself. It wraps the loader that a later finder gives for an awaited module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(self._spec.name, ()):
            action(module)


_FINDER = _Finder()
