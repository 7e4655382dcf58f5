"""Compares the allocator with the stock one on a GPU, without and with expandable segments.

Each allocator has a process of its own. They take turns at each measurement, for several rounds, so
that a slow spell of the machine hits all alike. A time is the best of the rounds, a size is the
worst, and a ratio is to the better of the two stock figures.
"""

import argparse
import collections
import contextlib
import ctypes
import gc
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = {"native": "", "expandable": "expandable_segments:True", "ipcrc": ""}
WASTE = "reserved / allocated"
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


def start(allocator: str) -> None:
    if allocator == "ipcrc":
        import torch_ipcrc  # noqa: F401
    torch.empty(1, device="cuda")


def time_workload(name: str) -> dict[str, float]:
    """From an empty cache, so that growing is part of it."""
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    began = time.perf_counter()
    result = WORKLOADS[name]()
    seconds = time.perf_counter() - began
    waste = torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return {f"{name}: seconds": seconds, f"{name}: {WASTE}": waste, f"{name}: result": result}


def time_allocations(library: str, threads: int) -> dict[str, float]:
    timer = ctypes.CDLL(library).nanoseconds_per_allocation
    timer.restype = ctypes.c_double
    return {f"ns to allocate and free, {threads} thread(s)": timer(threads)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=4, help="the first one loads kernels")
    parser.add_argument("--verbose", action="store_true", help="print every round's figures")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU. Without one, run tools/replay_traces.")

    rows: dict[str, dict[str, list[float]]] = collections.defaultdict(
        lambda: {allocator: [] for allocator in SETTINGS}
    )
    with contextlib.ExitStack() as stack:
        processes, starts = {}, []
        for allocator, settings in SETTINGS.items():
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
            processes[allocator] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            starts.append(processes[allocator].submit(start, allocator))
        library = compile_timer(stack.enter_context(tempfile.TemporaryDirectory()))
        for started in starts:
            started.result()

        jobs = [(time_workload, name) for name in arguments.workloads]
        jobs += [(time_allocations, library, threads) for threads in (1, 8)]
        for job in jobs:
            for _ in range(arguments.rounds):
                for allocator, process in processes.items():
                    for row, figure in process.submit(*job).result().items():
                        rows[row][allocator].append(figure)
                        if arguments.verbose:
                            print(f"{allocator} {row} {figure:.4f}", file=sys.stderr, flush=True)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':42}" + "".join(f"{name:>12}" for name in (*SETTINGS, "ratio")))
    for row, columns in rows.items():
        native, expandable, ours = map(max if WASTE in row else min, columns.values())
        ratio = "" if row.endswith("result") else f"{ours / min(native, expandable):.3f}"
        print(f"{row:42}{native:12.4f}{expandable:12.4f}{ours:12.4f}{ratio:>12}")


if __name__ == "__main__":
    main()
