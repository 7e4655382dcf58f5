"""Compares the allocator with the stock one on a GPU, without and with expandable segments.

Each allocator has a process of its own, and they run one after another. Ratios are to the better
of the two stock figures.
"""

import argparse
import ctypes
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = {"native": "", "expandable": "expandable_segments:True", "ipcrc": ""}
sys.path.insert(0, str(ROOT))


def compile_timer(folder: str) -> str:
    from torch_ipcrc import _toolchain

    torch_folder, library = Path(torch.__file__).parent, f"{folder}/allocation_speed.so"
    includes = [torch_folder / "include", *_toolchain.cuda_include_folders()]
    command = [_toolchain.compiler_command(), "-O2", "-std=c++20", "-shared", "-fPIC"]
    command += [str(ROOT / "tools/allocation_speed.cpp"), "-o", library]
    command += [f"-isystem{include}" for include in includes]
    command += [f"-L{torch_folder}/lib", "-lc10", "-lc10_cuda"]
    subprocess.run(command, check=True)
    return library


def start_afresh() -> None:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)


def measure(allocator: str, library: str, workloads: list[str]) -> dict[str, float]:
    if allocator == "ipcrc":
        import torch_ipcrc  # noqa: F401
    torch.empty(1, device="cuda")
    figures = {}
    for name in workloads:
        # The first run loads kernels. The second, timed, starts from an empty cache too.
        for _ in range(2):
            start_afresh()
            began = time.perf_counter()
            result = WORKLOADS[name]()
            figures[f"{name}: seconds"] = time.perf_counter() - began
        waste = torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated()
        figures |= {f"{name}: reserved / allocated": waste, f"{name}: result": result}

    start_afresh()
    timer = ctypes.CDLL(library).nanoseconds_per_allocation
    timer.restype = ctypes.c_double
    for threads in 1, 8:
        times = [timer(threads) for _ in range(3)]
        figures[f"ns to allocate and free, {threads} thread(s)"] = statistics.median(times)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print(json.dumps(measure(*arguments.child, arguments.workloads)))
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU. Without one, run tools/replay_traces.")

    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        library = compile_timer(folder)
        for allocator, settings in SETTINGS.items():
            command = [sys.executable, *sys.argv, "--child", allocator, library]
            environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings}
            output = subprocess.check_output(command, env=environment)
            columns[allocator] = json.loads(output.splitlines()[-1])

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':42}" + "".join(f"{name:>12}" for name in (*SETTINGS, "ratio")))
    for row in columns["ipcrc"]:
        native, expandable, ours = (column[row] for column in columns.values())
        ratio = "" if row.endswith("result") else f"{ours / min(native, expandable):.3f}"
        print(f"{row:42}{native:12.4f}{expandable:12.4f}{ours:12.4f}{ratio:>12}")


if __name__ == "__main__":
    main()
