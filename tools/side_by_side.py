"""Runs a benchmark's measurements under several allocators, each in a process of its own.

They take turns at each measurement, for several rounds, so that a slow spell of the machine hits
all alike.
"""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

Figures = dict[str, float]
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))


def _start(allocator: str) -> None:
    if allocator == "ipcrc":
        import torch_ipcrc  # noqa: F401
    torch.zeros(1, device="cuda")


def compare(settings: dict[str, str], jobs: Sequence[tuple[Callable[[], Figures], int]]) -> None:
    """Prints the median of each job's rounds, and the last allocator's over each of the others'."""
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")
    rows: dict[str, dict[str, list[float]]] = collections.defaultdict(
        lambda: {allocator: [] for allocator in settings}
    )
    with contextlib.ExitStack() as stack:
        processes, starts = {}, []
        for allocator, setting in settings.items():
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
            processes[allocator] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            starts.append(processes[allocator].submit(_start, allocator))
        for started in starts:
            started.result()
        for job, rounds in jobs:
            for _ in range(rounds):
                for allocator, process in processes.items():
                    for row, figure in process.submit(job).result().items():
                        rows[row][allocator].append(figure)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    names = [*settings, *(f"/ {name}" for name in list(settings)[:-1])]
    print(f"{'':52}" + "".join(f"{name:>15}" for name in names))
    for row, columns in rows.items():
        *others, ours = (sorted(column)[len(column) // 2] for column in columns.values())
        ratios = [ours / other if other else float("nan") for other in others]
        print(f"{row:52}" + "".join(f"{figure:15.3f}" for figure in (*others, ours, *ratios)))
