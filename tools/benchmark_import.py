"""Times the first compile, and what a later import adds to `import torch`."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TIMED_IMPORT = """
import time
began = time.perf_counter()
import torch
middle = time.perf_counter()
import torch_ipcrc
print(middle - began, time.perf_counter() - middle)
"""


def time_imports(cache: str) -> tuple[float, float]:
    # Installed packages have their bytecode, so let both sides cache it.
    environment = os.environ | {
        "TORCH_EXTENSIONS_DIR": cache,
        "PYTHONPYCACHEPREFIX": cache,
        "PYTHONDONTWRITEBYTECODE": "",
    }
    output = subprocess.check_output(
        [sys.executable, "-c", TIMED_IMPORT], env=environment, cwd=Path(__file__).parent.parent
    )
    torch_s, ours_s = map(float, output.split())
    return torch_s, ours_s


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        _, compile_s = time_imports(cache)
        runs = [time_imports(cache) for _ in range(9)]
    torch_s, ours_s = map(statistics.median, zip(*runs, strict=True))
    print(f"first import: {compile_s:.0f} s on {len(os.sched_getaffinity(0))} cores")
    print(f"later: {ours_s * 1e3:.0f} ms, {ours_s / torch_s:.1%} of torch's {torch_s * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
