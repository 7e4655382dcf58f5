"""Times sleep and wake on a GPU, beside a pinned copy, .to("cpu") and torch_memory_saver.

The weights are 291 tensors in the proportions of an 8B model. Each side has a process of its own,
and they are timed one at a time. A first sleep is timed once, and any other figure is a median.
"""

import argparse
import contextlib
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any
from unittest import mock

import torch

from .report import report
from .side_by_side import Figures
from .workloads import runnable, training

GIB = 2**30
SAVER = "torch_memory_saver"
ROUNDS = 5


def seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def make_weights(gib: float) -> list[torch.Tensor]:
    """Each holds its own number."""
    rows = [128256, *[4096, 1024, 1024, 4096, 14336, 14336, 14336, 1, 1] * 32, 1, 128256]
    words_in_a_row = int(gib * GIB / 4 / sum(rows))
    return [
        torch.full((count * words_in_a_row,), number, dtype=torch.int32, device="cuda")
        for number, count in enumerate(rows)
    ]


def check(weights: list[torch.Tensor], added: int) -> None:
    if not all((weight == number + added).all() for number, weight in enumerate(weights)):
        raise RuntimeError("the weights did not come back as they were")


def cycles(
    sleep: Callable[[], object], wake: Callable[[], object], between: Callable[[], object] = int
) -> tuple[float, float]:
    times = [(between(), seconds(sleep), seconds(wake))[1:] for _ in range(ROUNDS)]
    sleeps, wakes = zip(*times, strict=True)
    return statistics.median(sleeps), statistics.median(wakes)


def first_sleep(sleep: Callable[[], object], weights: list[torch.Tensor]) -> Figures:
    torch.cuda.synchronize()
    before = torch.cuda.mem_get_info()[0]
    first = seconds(sleep)
    freed = (torch.cuda.mem_get_info()[0] - before) / sum(weight.nbytes for weight in weights)
    return {"first": first, "freed": freed}


def time_ours(gib: float) -> Figures:
    import torch_ipcrc as ipcrc

    with ipcrc.region("weights"):
        weights = make_weights(gib)
    figures = first_sleep(lambda: ipcrc.sleep("weights"), weights)
    figures["backup"] = ipcrc.stats()["backup_bytes"] / sum(weight.nbytes for weight in weights)
    ipcrc.wake()
    sleep, wake = lambda: ipcrc.sleep("weights"), lambda: ipcrc.wake("weights")
    figures["later"], figures["wake"] = cycles(sleep, wake, lambda: [w.add_(1) for w in weights])
    figures["unchanged"], _ = cycles(sleep, wake)
    check(weights, ROUNDS)
    figures["discard"], figures["remake"] = cycles(lambda: ipcrc.sleep("weights", keep=False), wake)
    return figures


def time_saver(gib: float) -> Figures:
    saver = importlib.import_module(SAVER).torch_memory_saver
    torch.zeros(1, device="cuda")
    with saver.region(tag="kept", enable_cpu_backup=True):
        weights = make_weights(gib)
    sleep, wake = lambda: saver.pause("kept"), lambda: saver.resume("kept")
    figures = first_sleep(sleep, weights)
    saver.retain_cpu_backup = True
    wake()
    figures["later"], figures["wake"] = cycles(sleep, wake)
    check(weights, 0)
    with saver.region(tag="lost"):
        weights = make_weights(gib)
    figures["discard"], figures["remake"] = cycles(
        lambda: saver.pause("lost"), lambda: saver.resume("lost")
    )
    return figures


def time_stock(gib: float) -> Figures:
    weights = make_weights(gib)
    host = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
    device, gibs = host.cuda(), sum(weight.nbytes for weight in weights) / GIB
    out, back = cycles(lambda: host.copy_(device), lambda: device.copy_(host))
    to_cpu = seconds(lambda: [weight.to("cpu") for weight in weights])
    return {"out": out * gibs, "in": back * gibs, "to_cpu": to_cpu}


def training_waste(ours: bool) -> Figures:
    with contextlib.ExitStack() as stack:
        if ours:
            stack.enter_context(importlib.import_module("torch_ipcrc").region("training"))
        training()
    return {"waste": torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated()}


@contextlib.contextmanager
def saver_preloaded() -> Iterator[None]:
    """Its library needs CUDA's runtime before torch has loaded that."""
    from torch_ipcrc._build import _toolchain

    folders = [
        os.path.dirname(_toolchain.cuda_runtime_library()),
        os.environ.get("LD_LIBRARY_PATH"),
    ]
    with (
        mock.patch.dict(os.environ, LD_LIBRARY_PATH=":".join(filter(None, folders))),
        mock.patch.dict(os.environ, TORCH_IPCRC_MEMORY_SAVER="0"),
        importlib.import_module(SAVER).configure_subprocess(),
    ):
        yield


def in_a_process(job: Callable[[Any], Figures], argument: object) -> Figures:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(job, argument).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=8)
    parser.add_argument("--no-training", action="store_true", help="leave that workload out")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")

    ours, stock = in_a_process(time_ours, options.gib), in_a_process(time_stock, options.gib)
    saver: Figures = {}
    if importlib.util.find_spec(SAVER):
        with saver_preloaded():
            saver = in_a_process(time_saver, options.gib)
    else:
        print(f"{SAVER} is left out, since it is not installed: pip install '.[benchmark]'")

    def beside_saver(name: str, key: str, target: float | None, its_key: str = "") -> None:
        theirs = {SAVER: saver[its_key or key]} if saver else {}
        report(name, ours[key], theirs, target)

    beside_saver("s for a first sleep", "first", 0.3)
    report("s for a first sleep, beside .to", ours["first"], {'.to("cpu")': stock["to_cpu"]}, 0.2)
    for name, key, its_key, copy, target in (
        ("s for a later sleep", "later", "later", "out", 1.05),
        ("s for a sleep with nothing changed", "unchanged", "later", "out", 0.15),
        ("s for a wake", "wake", "wake", "in", 1.05),
    ):
        report(name, ours[key], {"a pinned copy": stock[copy]}, target)
        beside_saver(f"{name}, beside the saver", key, None, its_key)
    beside_saver("s for a sleep with keep=False", "discard", 0.5)
    beside_saver("s for its wake", "remake", 0.5)
    report("GPU memory freed, over the weights", ours["freed"], {"all": 1}, 0.99, True)
    report("backup, over the weights", ours["backup"], {}, limit=1.01)
    if not options.no_training and runnable(["training"]):
        wastes = [in_a_process(training_waste, with_us)["waste"] for with_us in (True, False)]
        name = "training in a region: reserved / allocated"
        report(name, wastes[0], {"native, in none": wastes[1]}, limit=1.02)


if __name__ == "__main__":
    main()
