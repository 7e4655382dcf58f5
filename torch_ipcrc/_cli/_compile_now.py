"""``python -m torch_ipcrc build``."""

from .. import _build


def run() -> None:
    # The package's import has done the work.
    print(_build.find(_build.source_folder()))
