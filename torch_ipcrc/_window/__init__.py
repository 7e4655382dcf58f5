"""Windows: buffers that the ranks of a group write into directly. See ``docs/windows.md``."""

from ._window import Window, sweep_registrations

__all__ = ["Window", "sweep_registrations"]
