"""Where an object lies in a structure, in the words of an error."""

import reprlib
from collections.abc import Sequence


class Attribute(str):
    """A key of a dict among a composite's parts. An error shows it as the composite's attribute."""

    __slots__ = ()


class Place:
    """It is formatted only for an error: keys can be huge."""

    def __init__(self, path: Sequence[object]) -> None:
        self._path = path

    def __str__(self) -> str:
        brief = reprlib.Repr()
        brief.maxstring, brief.maxlevel = 200, 3
        steps = ["obj"]
        for step in self._path:
            if isinstance(step, Attribute):
                # The last step was the index of that dict.
                steps[-1] = f".{step}"
            else:
                steps.append(f"[{brief.repr(step)}]")
        return "".join(steps)
