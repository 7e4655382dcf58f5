"""Runs every benchmark that this machine can, and prints each figure beside its baseline.

With a GPU that takes about a quarter of an hour. Each part is a module of tools/benchmarks/, which
can be run by itself, with options of its own.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from benchmarks.report import FILE_VARIABLE, Figure

ROOT = Path(__file__).resolve().parent.parent
PARTS = (
    "allocator",
    "idle_memory",
    "sharing",
    "sleep",
    "publications",
    "scale",
    "cublas",
    "pinned",
    "vllm_engine",
    "windows",
    "kv",
    "import",
)
NEED_NO_GPU = "scale", "windows", "kv", "import"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


def run(part: str, figures: Path, *arguments: str) -> bool:
    print(f"\n== {part}", flush=True)
    if part not in NEED_NO_GPU and not torch.cuda.is_available():
        print("This needs a GPU.")
        return True
    launcher = (*TORCHRUN, "--nproc-per-node=2") if part == "windows" else ()
    module = "import_time" if part == "import" else part
    command = [sys.executable, *launcher, "-m", f"tools.benchmarks.{module}", *arguments]
    environment = {**os.environ, FILE_VARIABLE: str(figures.absolute())}
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--figures", type=Path, help="add the figures to this file, as JSON lines")
    parser.add_argument("--chart", type=Path, help="draw them into this file: docs/chart.svg")
    parser.add_argument("--beside", type=Path, help="also time allocation beside this checkout")
    options = parser.parse_args()
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install '.[benchmark]'")

    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    machine = f"{where}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
    print(f"{machine}. Each line has our figure, and then its baselines.")
    with tempfile.NamedTemporaryFile() as scratch:
        path = options.figures or Path(scratch.name)
        failed = [part for part in options.only if not run(part, path)]
        if options.beside and not run("other_checkout", path, str(options.beside.absolute())):
            failed.append("other_checkout")
        if options.chart:
            from benchmarks.chart import draw

            lines = path.read_text().splitlines()
            draw([Figure(**json.loads(line)) for line in lines], machine, options.chart)
    if failed:
        raise SystemExit(f"These did not finish: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
