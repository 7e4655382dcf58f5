"""Runs a benchmark's measurements under several allocators, each in a process of its own.

They take turns at each measurement, for several rounds, so that a slow spell of the machine hits
all alike.
"""

import collections
import contextlib
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

Figures = dict[str, float]
Processes = dict[str, ProcessPoolExecutor]
OURS = "ipcrc"


def check_backend(ours: bool) -> None:
    """A setting could otherwise have an allocator compared with itself."""
    if (torch.cuda.get_allocator_backend() == OURS) != ours:
        raise RuntimeError(
            f"our allocator is {'not ' if ours else ''}installed in a process that is to measure "
            f"{'it' if ours else 'a baseline'}. Unset the TORCH_IPCRC_ variables."
        )


def _start(allocator: str) -> None:
    if allocator == OURS:
        import torch_ipcrc  # noqa: F401
    elif allocator == "RMM pool":
        import rmm.allocators.torch

        rmm.reinitialize(pool_allocator=True, initial_pool_size=0)
        torch.cuda.memory.change_current_allocator(rmm.allocators.torch.rmm_torch_allocator)
    torch.zeros(1, device="cuda")
    check_backend(ours=allocator == OURS)


@contextlib.contextmanager
def started(baselines: dict[str, str]) -> Iterator[Processes]:
    """Ours, and each baseline with its PYTORCH_CUDA_ALLOC_CONF."""
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")
    with contextlib.ExitStack() as stack:
        processes, starts = {}, []
        for allocator, setting in {**baselines, OURS: ""}.items():
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
            processes[allocator] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            starts.append(processes[allocator].submit(_start, allocator))
        for start in starts:
            start.result()
        yield processes


def keep_to_one_core(processes: Processes) -> None:
    """Cores can differ by more than the allocators do. Threads that run already stay free."""
    core = max(os.sched_getaffinity(0))
    for process in processes.values():
        process.submit(os.sched_setaffinity, 0, {core}).result()


def measure(
    processes: Processes,
    job: Callable[[], Figures],
    rounds: int,
    summary: Callable[[str, Sequence[float]], float] = lambda _, all: statistics.median(all),
) -> Iterator[tuple[str, float, Figures]]:
    """Yields each figure's name, ours, and the baselines'."""
    rows: dict[str, dict[str, list[float]]] = collections.defaultdict(
        lambda: {allocator: [] for allocator in processes}
    )
    for _ in range(rounds):
        for allocator, process in processes.items():
            for name, figure in process.submit(job).result().items():
                rows[name][allocator].append(figure)
    for name, columns in rows.items():
        figures = {allocator: summary(name, column) for allocator, column in columns.items()}
        yield name, figures.pop(OURS), figures
