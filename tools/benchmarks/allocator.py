"""Compares the allocator with the stock one on a GPU, without and with expandable segments.

A time is the best of the rounds, and a size the worst. If RMM is installed, its pool is timed too,
on one thread: eight take it minutes. It has no statistics for PyTorch, so it runs no workload.
"""

import argparse
import ctypes
import gc
import importlib
import importlib.util
import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from .report import report
from .side_by_side import Figures, keep_to_one_core, measure, started
from .workloads import WORKLOADS, module_of, runnable

STOCK = {"native": "", "expandable": "expandable_segments:True"}
RMM = "RMM pool"
WASTE = "reserved / allocated"
LIMITS = {f"training: {WASTE}": 1.02, f"generation: {WASTE}": 1.03}


def compile_timer(folder: str) -> str:
    from torch_ipcrc._build import _toolchain

    torch_folder, library = Path(torch.__file__).parent, f"{folder}/allocation_speed.so"
    includes = [torch_folder / "include", *_toolchain.cuda_include_folders()]
    command = [_toolchain.compiler_command(), "-O2", "-std=c++20", "-shared", "-fPIC"]
    command += [str(Path(__file__).with_name("allocation_speed.cpp")), "-o", library]
    command += [f"-isystem{include}" for include in includes]
    command += [f"-L{torch_folder}/lib", "-lc10", "-lc10_cuda"]
    subprocess.run(command, check=True)
    return library


def import_models(workloads: list[str]) -> None:
    """In all processes at once, since it takes longer than the workloads."""
    for workload in workloads:
        importlib.import_module(module_of(workload))


def time_workload(name: str) -> Figures:
    """From an empty cache, so that growing is part of it."""
    torch.cuda.empty_cache()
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


def time_allocations(library: str, threads: int) -> Figures:
    timer = ctypes.CDLL(library).nanoseconds_per_allocation
    timer.restype = ctypes.c_double
    return {f"ns to allocate and free, {threads} thread(s)": timer(threads)}


def summary(name: str, rounds: Sequence[float]) -> float:
    return max(rounds) if WASTE in name else min(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="the first one loads kernels")
    options = parser.parse_args()
    workloads = runnable(options.workloads)
    baselines = STOCK | ({RMM: ""} if importlib.util.find_spec("rmm") else {})

    with started(baselines) as processes, tempfile.TemporaryDirectory() as folder:
        without_rmm = {name: process for name, process in processes.items() if name != RMM}
        imports = [process.submit(import_models, workloads) for process in without_rmm.values()]
        library = compile_timer(folder)
        for done in imports:
            done.result()
        for threads, target, timed in (1, 1 / 10, processes), (8, 1 / 30, without_rmm):
            job = partial(time_allocations, library, threads)
            for name, ours, others in measure(timed, job, options.rounds, summary):
                report(name, ours, {allocator: others[allocator] for allocator in STOCK}, target)
                if RMM in others:
                    report(f"{name}, beside RMM", ours, {RMM: others[RMM]})
        # RMM's pool never gives memory back, and the workloads need it.
        if RMM in processes:
            processes[RMM].shutdown()
        keep_to_one_core(without_rmm)
        for workload in workloads:
            job = partial(time_workload, workload)
            for name, ours, stock in measure(without_rmm, job, options.rounds, summary):
                targets = {f"{workload}: {WASTE}": 1, f"{workload}: seconds": 1.02}
                report(name, ours, stock, targets.get(name), limit=LIMITS.get(name))


if __name__ == "__main__":
    main()
