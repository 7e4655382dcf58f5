"""``keep``: has a publication open, so that it outlives the processes that use it."""

import contextlib
import time

from .._errors import IpcError
from .._sharing._publication import open_by_name

# Seconds between two looks at whether another publication has taken the name.
_STEP = 0.1


def run(name: str, timeout: float) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                kept, _ = open_by_name(name, timeout, only_to_keep=True)
            except (IpcError, TimeoutError, ValueError) as error:
                raise SystemExit(str(error)) from None
            print(
                f"Keeping {name!a}, now at version {kept.version()}. Ctrl-C ends that.", flush=True
            )
            while not kept.is_replaced():
                time.sleep(_STEP)
