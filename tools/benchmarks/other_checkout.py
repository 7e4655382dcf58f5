"""Compares the time to allocate and free on a GPU with that of another checkout, such as a release.

This checkout has used a region before, and allocates outside it. The processes take turns on one
core, and a figure is the median of the rounds.
"""

import argparse
import contextlib
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from .allocator import compile_timer, time_allocations
from .report import report
from .side_by_side import OURS, check_backend, keep_to_one_core, measure


def start(other_checkout: Path | None) -> None:
    if other_checkout:
        sys.path.insert(0, str(other_checkout))
    import torch_ipcrc as ipcrc

    with contextlib.nullcontext() if other_checkout else ipcrc.region("unused from now on"):
        torch.zeros(1, device="cuda")
    check_backend(ours=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as made by: git worktree add FOLDER COMMIT")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    if not (options.folder / "torch_ipcrc/__init__.py").is_file():
        parser.error(f"{options.folder} has no torch_ipcrc/. Name the top folder of a checkout.")
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")

    # The second process of the other checkout shows how far two processes differ by chance.
    checkouts = dict.fromkeys(("other", "other again"), options.folder.resolve()) | {OURS: None}
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for name in checkouts
        }
        for begun in [processes[name].submit(start, at) for name, at in checkouts.items()]:
            begun.result()
        keep_to_one_core(processes)
        timer = compile_timer(stack.enter_context(tempfile.TemporaryDirectory()))
        job = partial(time_allocations, timer, 1)
        for name, ours, others in measure(processes, job, options.rounds):
            report(f"{name}, outside a region", ours, others, 1.05)


if __name__ == "__main__":
    main()
