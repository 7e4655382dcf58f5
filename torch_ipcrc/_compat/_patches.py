"""Changes to other people's modules, which are taken back together if the import fails."""

import contextlib
from typing import Any


class Patches(contextlib.ExitStack):
    """Leaving its ``with`` block undoes them all, unless ``pop_all()`` was called."""

    def set(self, owner: Any, name: str, value: object) -> None:
        own = dict(vars(owner))
        setattr(owner, name, value)
        if name in own:
            self.callback(setattr, owner, name, own[name])
        else:
            self.callback(delattr, owner, name)
