"""Compares sending CUDA tensors to another process with stock PyTorch's way.

Each side has a sender and a receiver of its own, and the two sides take turns. A figure is the
median over the rounds of the time to send, to open, and to drop at both ends.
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
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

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


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    # Or a full collection, owed to earlier steps, would land in whichever is timed next.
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
        raise SystemExit("This needs a GPU. Without one, run tools/benchmark_scale.py.")

    rows: dict[tuple[str, str], list[list[float]]] = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        sides = {"stock": Side(stack, ours=False), "ours": Side(stack, ours=True)}
        for side in sides.values():
            for started in side.started:
                started.result()
            side.hand_over("small")
        floors = []
        for turn in range(rounds):
            for name, side in sides.items():
                for label in "first", "later":
                    rows[f"ms, 8B model, {label}", name].append(side.hand_over("model"))
                for process in side.sender, side.receiver:
                    process.submit(forget_model).result()
                rows["us, 4 KiB, 500 held", name].append(side.hand_over("small", 500))
                together = side.hand_over("ticket" if name == "ours" else "small", 1000)
                rows["us each, 1,000 in a ticket", name].append(together)
                # Stock takes seconds for each of these.
                if turn < 2:
                    rows["us, 4 KiB, 20,000 held", name].append(side.hand_over("small", 20_000))
            floors.append(sides["ours"].sender.submit(pickling_alone, 500).result() / 500)
        sides["ours"].sender.submit(revoke).result()

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':35}" + "".join(f"{part:>16}" for part in (*PARTS, "total", "ratio")))
    totals = {key: statistics.median(map(sum, runs)) for key, runs in rows.items()}
    for (row, name), runs in sorted(rows.items(), key=lambda item: item[0][0]):
        scale = 1e3 if row.startswith("ms") else 1e6
        times = [*map(statistics.median, zip(*runs, strict=True)), totals[row, name]]
        ratio = f"{totals[row, name] / totals[row, 'stock']:16.3f}" if name == "ours" else ""
        print(f"{row:29}{name:6}" + "".join(f"{each * scale:16.2f}" for each in times) + ratio)
    print(f"Pickling and unpickling the tuple alone: {statistics.median(floors) * 1e6:.1f} us")


def revoke() -> None:
    sys.modules["torch_ipcrc"].revoke_unopened()


if __name__ == "__main__":
    main()
