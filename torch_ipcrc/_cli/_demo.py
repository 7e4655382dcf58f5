"""A producer hands a model's weights to two consumers. One is killed, and the memory comes back.

Before that, the producer sleeps and wakes.
"""

import os
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.multiprocessing
from torch import nn

from .._install import is_installed
from .._memory import empty, empty_cache, holders, stats
from .._sharing import receive, share, wait_until
from .._sleep import region, sleep, wake

_WIDTH, _LAYERS = 2048, 8
_PATIENCE_S = 120


def _model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(_LAYERS)))


@torch.no_grad()
def _compute(weights: dict[str, torch.Tensor]) -> float:
    """Uses no matrix product, whose cuBLAS workspace would show in the table."""
    x = torch.ones(_WIDTH, device=next(iter(weights.values())).device)
    for weight in weights.values():
        x = (weight * x).sum(1).tanh()
    return x.sum().item()


def _consumer(pipe: Connection) -> None:
    weights = receive(pipe.recv())
    while pipe.recv() == "compute":
        pipe.send(_compute(weights))
    del weights
    pipe.send("dropped")
    pipe.recv()


def _ask(pipe: Connection, request: str) -> Any:
    pipe.send(request)
    if not pipe.poll(_PATIENCE_S):
        raise SystemExit(f"A consumer did not answer in {_PATIENCE_S} s.")
    return pipe.recv()


def _check_result(pipe: Connection, name: str, expected: float) -> None:
    result = _ask(pipe, "compute")
    if abs(result - expected) > 1e-4:
        raise SystemExit(f"Consumer {name} computed {result}, and the producer {expected}.")
    print(f"  {name} computes {result:.5f}, as the producer did")


def _pids() -> set[int]:
    return {pid for block in holders() for pid in block.pids}


def _settle(pids: set[int | None]) -> None:
    if not wait_until(lambda: _pids() == pids, _PATIENCE_S):
        raise SystemExit(f"The holders should be {pids}, and are {_pids()}.")


def run() -> None:
    on_gpu = torch.cuda.is_available() and is_installed()
    device = "cuda" if on_gpu else "cpu"
    where = f"the GPU, {torch.cuda.get_device_name()}" if on_gpu else "the host back end: no GPU"
    context = torch.multiprocessing.get_context("spawn")
    pipes, consumers = {}, {}
    for name in "AB":
        pipes[name], theirs = context.Pipe()
        consumers[name] = context.Process(target=_consumer, args=(theirs,), daemon=True)
        consumers[name].start()
        theirs.close()
    names = {consumer.pid: name for name, consumer in consumers.items()}

    def row(*cells: object) -> None:
        print("{:<44}{:>8}{:>10}{:>11}{:>10}{:>10}".format(*cells), flush=True)

    def step(text: str) -> None:
        now = stats(device)
        sizes = (f"{now[f'{key}_bytes'] >> 20} MiB" for key in ("allocated", "limbo", "reserved"))
        who = " ".join(sorted(names[pid] for pid in _pids())) or "-"
        row(text, who, sum(block.unopened for block in holders()), *sizes)

    print(f"Running on {where}.")
    print(
        f"The producer is process {os.getpid()}; "
        + " and ".join(f"{n} is {pid}" for pid, n in names.items())
        + ".\n"
    )
    row("", "holders", "unopened", "allocated", "in limbo", "reserved")

    torch.manual_seed(0)
    with region("weights"):
        weights = {
            name: empty(weight.shape, device=device).copy_(weight)
            for name, weight in _model().state_dict().items()
        }
    expected = _compute(weights)
    step(f"The producer makes {len(weights)} weights")

    sleep(device=device)
    step("It sleeps")
    wake(device=device)
    if (result := _compute(weights)) != expected:
        raise SystemExit(f"The producer computed {result} after its sleep, and {expected} before.")
    step("It wakes, and computes the same")

    ticket = share(weights, readers=2)
    step("It shares them")

    for name, pipe in pipes.items():
        pipe.send(ticket)
        _check_result(pipe, name, expected)
    step("A and B have opened them")

    del weights
    step("The producer drops them")

    consumers["A"].kill()
    consumers["A"].join()
    _settle({consumers["B"].pid})
    step("A is killed")
    _check_result(pipes["B"], "B", expected)

    _ask(pipes["B"], "drop")
    _settle(set())
    step("B drops them")

    empty_cache()
    step("The producer empties its cache")
    pipes["B"].send("exit")
    consumers["B"].join()
    if left := stats(device)["reserved_bytes"]:
        raise SystemExit(f"{left} bytes did not come back.")
    print("\nAll the memory came back.")
