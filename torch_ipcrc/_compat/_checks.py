"""Checks that a private name is still what we take it for, and what happens if it is not."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from _torch_ipcrc_entry import say

from . import _versions


class MismatchError(Exception):
    """What a probe raises if it finds something other than it expects."""


class Check:
    """Its probe runs once, at the first question. Any exception from the probe is a failure."""

    def __init__(self, what: str, loss: str, probe: Callable[[], object]) -> None:
        self.what, self.loss, self._probe = what, loss, probe
        self._reported = False

    @functools.cached_property
    def failure(self) -> str | None:
        try:
            self._probe()
        except MismatchError as error:
            return str(error)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def passes(self) -> bool:
        """For a feature that the program can do without. A failure is reported once, on stderr."""
        if self.failure is not None and not self._reported:
            self._reported = True
            say(describe(self.what, self.loss, self.failure))
        return self.failure is None

    def require(self, error: type[Exception] = RuntimeError) -> None:
        """For a feature that the program has asked for."""
        if self.failure is not None:
            raise error(f"torch_ipcrc: {describe(self.what, self.loss, self.failure)}")


def check(what: str, loss: str) -> Callable[[Callable[[], object]], Check]:
    """Turns a probe into a ``Check``. ``loss`` is a clause that says what a failure means."""
    return functools.partial(Check, what, loss)


def describe(what: str, loss: str, failure: str) -> str:
    return (
        f"the check of {what} failed on torch {torch.__version__} ({failure}), so {loss}. "
        f"{_versions.CURE}"
    )


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise MismatchError(otherwise)


def expect_attributes(owner: Any, names: str) -> None:
    missing = [name for name in names.split() if not hasattr(owner, name)]
    expect(not missing, f"{getattr(owner, '__name__', owner)} has no {', '.join(missing)}")


def expect_parameters(function: Any, names: str, more: bool = False) -> None:
    """With ``more``, optional parameters may follow. A wrapper that takes ``*args`` passes."""
    function = inspect.unwrap(function)
    code, wanted = function.__code__, names.split()
    if code.co_flags & inspect.CO_VARARGS:
        return
    found = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    optional = len(function.__defaults__ or ()) + len(function.__kwdefaults__ or ())
    fits = found[: len(wanted)] == wanted and len(found) <= len(wanted) + more * optional
    expect(fits, f"{function.__qualname__} takes ({', '.join(found)})")


def names_used_by(function: Any) -> set[str]:
    """The globals and attributes that its code names, that of its inner functions included."""
    names: set[str] = set()
    codes = [inspect.unwrap(function).__code__]
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    return names


def expect_uses(function: Any, names: str) -> None:
    """For what only an instance has, and for a name that we replace under its caller."""
    missing = sorted(set(names.split()) - names_used_by(function))
    expect(not missing, f"{function.__qualname__} does not use {', '.join(missing)}")
