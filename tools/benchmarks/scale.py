"""Shows that sharing does not slow down or swell with the number of blocks, under `ulimit -n 1024`.

It runs on a GPU if there is one, and on the host otherwise.
"""

import argparse
import gc
import os
import pickle
import resource
import select
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

import torch_ipcrc as ipcrc

from .process_memory import resident
from .report import report

BATCH = 2000
# In a receiver: what it keeps, and what it has just opened.
kept: list[Any] = []
opened: list[Any] = []
# In an owner: the process that it sends to.
receivers: list[ProcessPoolExecutor] = []


def start() -> None:
    # A collection takes time in proportion to all objects, which would hide our own cost.
    gc.disable()


def blocks(count: int, device: str) -> list[torch.Tensor]:
    empty = torch.empty if device == "cuda" else ipcrc.empty
    return [empty(128, device=device) for _ in range(count)]


def keep(ticket: ipcrc.Ticket) -> None:
    kept.append(ipcrc.receive(ticket))


def bytes_of_bare_tensors(count: int) -> int:
    """What tensors and their storages take without any of ours."""
    before = resident()
    kept.append([torch.empty(0) for _ in range(count)])
    return resident() - before


def time_open(messages: list[bytes]) -> float:
    began = time.perf_counter()
    opened.extend(map(pickle.loads, messages))
    return time.perf_counter() - began


def time_drop() -> float:
    began = time.perf_counter()
    opened.clear()
    return time.perf_counter() - began


def costs(receiver: ProcessPoolExecutor, device: str) -> list[float]:
    """Microseconds for one send, open, sender's drop and receiver's drop."""
    tensors = blocks(BATCH, device)
    began = time.perf_counter()
    messages = [bytes(ForkingPickler.dumps(tensor)) for tensor in tensors]
    sending = time.perf_counter() - began
    opening = receiver.submit(time_open, messages).result()
    opened.extend(tensors)
    del tensors
    times = sending, opening, time_drop(), receiver.submit(time_drop).result()
    return [seconds / BATCH * 1e6 for seconds in times]


def fill(receiver: ProcessPoolExecutor, count: int, device: str) -> tuple[int, int]:
    """Has `receiver` hold so many blocks. Returns the bookkeeping of the owner, and its own."""
    bare = receiver.submit(bytes_of_bare_tensors, count).result()
    kept.extend(blocks(count, device))
    before = resident(), receiver.submit(resident).result()
    for first in range(0, count, BATCH):
        receiver.submit(keep, ipcrc.share(kept[first : first + BATCH])).result()
    return resident() - before[0], receiver.submit(resident).result() - before[1] - bare


def own(device: str) -> None:
    """Makes this process an owner, with a receiver of its own."""
    receivers.append(ProcessPoolExecutor(1, get_context("spawn"), start))
    costs(receivers[0], device)


def as_owner(function: Any, *arguments: Any) -> Any:
    return function(receivers[0], *arguments)


def many_blocks(count: int, device: str) -> None:
    empty, full = (ProcessPoolExecutor(1, get_context("spawn"), start) for _ in range(2))
    with empty, full:
        for started in [owner.submit(own, device) for owner in (empty, full)]:
            started.result()
        owners, holders = full.submit(as_owner, fill, count, device).result()
        rounds = [
            [owner.submit(as_owner, costs, device).result() for owner in (empty, full)]
            for _ in range(15)
        ]
        for owner in empty, full:
            owner.submit(as_owner, ProcessPoolExecutor.shutdown).result()
    for index, part in enumerate(("send", "open", "sender's drop", "receiver's drop")):
        none, many = (statistics.median(r[side][index] for r in rounds) for side in range(2))
        report(f"us for one {part}, {count:,} held", many, {"none held": none}, 1.5)
    report("bytes of bookkeeping for a block, in its owner", owners / count, {}, limit=300)
    report("bytes of bookkeeping for a block, in its holder", holders / count, {}, limit=300)


def reopen(messages: list[bytes]) -> int:
    for message in messages:
        pickle.loads(message)
    return resident()


def resends(count: int, device: str) -> None:
    [tensor], sizes = blocks(1, device), []
    with ProcessPoolExecutor(1, get_context("spawn"), start) as receiver:
        for _ in range(count // BATCH):
            messages = [bytes(ForkingPickler.dumps(tensor)) for _ in range(BATCH)]
            sizes.append((receiver.submit(reopen, messages).result(), resident()))
    (holder_then, owner_then), (holder_now, owner_now) = sizes[len(sizes) // 10], sizes[-1]
    grown = holder_now - holder_then + owner_now - owner_then
    report(f"KiB gained over {count * 9 // 10:,} resends of one tensor", grown / 1024, {})


def hold_and_write(ticket: ipcrc.Ticket, ready: Any) -> None:
    tensor = ipcrc.receive(ticket)
    tensor.add_(1)[0].item()
    ready.send(None)
    while True:
        tensor.add_(1)


def reclaim_delay(device: str) -> float:
    """Seconds from a killed holder's real exit until its block is free."""
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch_ipcrc"])
    ours, theirs = context.Pipe()
    ticket = ipcrc.share(ipcrc.empty(2**22, device=device))
    holder = context.Process(target=hold_and_write, args=(ticket, theirs))
    holder.start()
    ours.recv()

    def allocated() -> int:
        if device == "cuda":
            return torch.cuda.memory_allocated()
        return ipcrc.stats(device)["allocated_bytes"]

    with open(os.pidfd_open(holder.pid), "rb") as pidfd:
        held = allocated()
        holder.kill()
        while True:
            alive_at, freed = time.perf_counter(), allocated() < held
            if select.select([pidfd], [], [], 0)[0]:
                break
            if freed:
                raise SystemExit("A block was freed before its killed holder had exited.")
    while allocated() == held:
        pass
    delay = time.perf_counter() - alive_at
    holder.join()
    return delay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    many_blocks(arguments.blocks, arguments.device)
    resends(arguments.blocks, arguments.device)
    # Polling PyTorch's statistics sets off full collections, which would count as delay.
    gc.disable()
    delays = [reclaim_delay(arguments.device) for _ in range(3)]
    report(
        "ms from a killed holder's exit until its block is free", max(delays) * 1e3, {}, limit=50
    )


if __name__ == "__main__":
    main()
