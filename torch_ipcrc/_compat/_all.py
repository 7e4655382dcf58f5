"""The list of every check in this folder, for the doctor and the tests."""

import importlib
import pkgutil
from pathlib import Path

from ._checks import Check


def checks() -> list[Check]:
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (importlib.import_module(f".{name}", __package__) for name in names)
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if isinstance(value, Check)]
