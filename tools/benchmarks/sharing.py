"""Compares sending CUDA tensors to another process with stock PyTorch's way.

Each side has a sender and a receiver of its own, and the two sides take turns. A figure is the
median over the rounds of the time to send, to open, and to drop at both ends. Only the model's
first hand-over starts with nothing mapped.
"""

import argparse
import collections
import contextlib
import gc
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .report import report
from .side_by_side import check_backend

MODEL_FIRST, MODEL_LATER = (f"ms to hand over an 8B model, {when}" for when in ("first", "later"))
FEW, MANY = (f"us to hand over 4 KiB, {count:,} held" for count in (500, 20_000))
TICKET = "us for each of 1,000 in a ticket"
TARGETS = {MODEL_FIRST: 1 / 5, MODEL_LATER: 1 / 20, FEW: 1 / 3, MANY: 1 / 5, TICKET: 1 / 20}
PARTS = ("send", "open", "sender's drop", "receiver's drop")
# The parameters of a decoder of 8 billion: 291 tensors, 15 GiB in bfloat16.
LAYER = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (4096,)]
LAYER += [(14336, 4096), (14336, 4096), (4096, 14336), (4096,)]
MODEL = [(128256, 4096), *LAYER * 32, (4096,), (128256, 4096)]

# What the sender or the receiver has, from one step to the next.
objects: list[Any] = []
model: dict[str, torch.Tensor] = {}


def start(ours: bool) -> None:
    if ours:
        import torch_ipcrc  # noqa: F401
    torch.ones(1, device="cuda").sum().item()
    check_backend(ours)


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    # Otherwise the garbage of earlier steps could set off a full collection during this one.
    gc.collect()
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = action()
    torch.cuda.synchronize()
    return time.perf_counter() - began, result


def send(what: str, count: int) -> tuple[float, list[bytes]]:
    if what == "model":
        for i, shape in enumerate([] if model else MODEL):
            model[f"w{i}"] = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
        objects.append(model)
    else:
        objects.extend(torch.ones(1024, device="cuda") for _ in range(count))
    if what == "ticket":
        return timed(lambda: [bytes(sys.modules["torch_ipcrc"].share(objects))])
    return timed(lambda: [bytes(ForkingPickler.dumps(item)) for item in objects])


def receive(what: str, messages: list[bytes]) -> float:
    load = sys.modules["torch_ipcrc"].receive if what == "ticket" else pickle.loads
    return timed(lambda: objects.extend(map(load, messages)))[0]


def drop() -> float:
    return timed(objects.clear)[0]


def forget_model() -> None:
    model.clear()
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()


def ignore(*_: object) -> None:
    pass


class Inert:
    """Pickles as a tensor does, with a function that does nothing."""

    def __init__(self) -> None:
        self.arguments = torch.multiprocessing.reductions.reduce_tensor(
            torch.ones(1024, device="cuda")
        )[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return ignore, self.arguments


def pickling_alone(count: int) -> float:
    items = [Inert()] * count
    return timed(lambda: [pickle.loads(bytes(ForkingPickler.dumps(item))) for item in items])[0]


class Side:
    def __init__(self, stack: contextlib.ExitStack, ours: bool) -> None:
        self.sender, self.receiver = (
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in range(2)
        )
        self.started = [process.submit(start, ours) for process in (self.sender, self.receiver)]

    def hand_over(self, what: str, count: int = 1) -> list[float]:
        sending, messages = self.sender.submit(send, what, count).result()
        opening = self.receiver.submit(receive, what, messages).result()
        drops = [process.submit(drop).result() for process in (self.sender, self.receiver)]
        return [seconds / count for seconds in (sending, opening, *drops)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU. Without one, run python -m tools.benchmarks.scale.")

    rows: dict[tuple[str, str], list[list[float]]] = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        sides = {"stock": Side(stack, ours=False), "ours": Side(stack, ours=True)}
        for side in sides.values():
            for started in side.started:
                started.result()
            side.hand_over("small")
        floors = []
        for _ in range(rounds):
            for name, side in sides.items():
                for row in MODEL_FIRST, MODEL_LATER:
                    rows[row, name].append(side.hand_over("model"))
                for process in side.sender, side.receiver:
                    process.submit(forget_model).result()
        for _ in range(3 * rounds):
            for name, side in sides.items():
                rows[FEW, name].append(side.hand_over("small", 500))
                together = "ticket" if name == "ours" else "small"
                rows[TICKET, name].append(side.hand_over(together, 1000))
            floors.append(sides["ours"].sender.submit(pickling_alone, 500).result() / 500)
        # Stock takes seconds for each of these.
        for name, side in [*sides.items()] * 2:
            rows[MANY, name].append(side.hand_over("small", 20_000))
        sides["ours"].sender.submit(revoke).result()

    for row, target in TARGETS.items():
        scale = 1e3 if row.startswith("ms") else 1e6
        stock, ours = (statistics.median(map(sum, rows[row, name])) * scale for name in sides)
        report(row, ours, {"stock": stock}, target)
        for name in sides:
            times = zip(
                PARTS, map(statistics.median, zip(*rows[row, name], strict=True)), strict=True
            )
            print(f"    {name}: " + ", ".join(f"{part} {each * scale:.2f}" for part, each in times))
    report("us to pickle and unpickle the tuple alone", statistics.median(floors) * 1e6, {})


def revoke() -> None:
    sys.modules["torch_ipcrc"].revoke_unopened()


if __name__ == "__main__":
    main()
