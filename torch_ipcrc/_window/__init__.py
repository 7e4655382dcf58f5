"""Windows: buffers that the ranks of a group write into directly. See ``docs/windows.md``."""

from ._window import Window

__all__ = ["Window"]
