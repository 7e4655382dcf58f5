"""Times the first compile, and what a later import, or the entry point, adds to `import torch`."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from .report import report

TIMED_IMPORT = """
import time
began = time.perf_counter()
import torch
middle = time.perf_counter()
import _torch_ipcrc_entry
_torch_ipcrc_entry.load()
loaded = time.perf_counter()
import torch_ipcrc
print(middle - began, loaded - middle, time.perf_counter() - loaded)
"""


def time_imports(cache: str) -> list[float]:
    # Installed packages have their bytecode, so let both sides cache it.
    environment = os.environ | {
        "TORCH_EXTENSIONS_DIR": cache,
        "PYTHONPYCACHEPREFIX": cache,
        "PYTHONDONTWRITEBYTECODE": "",
        # So that the entry point runs where it is timed, installed or not.
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
    output = subprocess.check_output(
        [sys.executable, "-c", TIMED_IMPORT], env=environment, cwd=Path(__file__).parents[2]
    )
    return [float(seconds) for seconds in output.split()]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        *_, compile_s = time_imports(cache)
        runs = [time_imports(cache) for _ in range(7)]
    torch_ms, entry_ms, ours_ms = (1e3 * statistics.median(s) for s in zip(*runs, strict=True))
    report(
        f"s for the first import, on {len(os.sched_getaffinity(0))} cores", compile_s, {}, limit=90
    )
    report("ms for a later import", ours_ms, {"import torch": torch_ms}, 0.1)
    report("ms for the entry point, when it is not enabled", entry_ms, {}, limit=5)


if __name__ == "__main__":
    main()
