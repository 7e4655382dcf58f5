"""``python -m torch_ipcrc build``."""

import importlib.util

from .. import _build


def run() -> None:
    # An image may ship with no compiler, and only then open its first table.
    if importlib.util.find_spec("lmdb") is not None:
        _build.load(_build.source_folder(), _build.TABLE)
    # The package's import has compiled the rest.
    print(_build.find(_build.source_folder()))
