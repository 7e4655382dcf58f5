"""Times a publication between a trainer and two engines on one GPU: sleep, attach and a turn.

The weights are those of sleep.py. A sleep or a wake lasts from the order to all three until the
last has answered, and is the median of the rounds after the first, which pins the backup.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch

import torch_ipcrc as ipcrc

from .report import report
from .sleep import GIB, ROUNDS, cycles, make_weights

# In a member, its publication.
policy: Any = None


class Member:
    """A process with a context, which calls the functions below."""

    def __init__(self) -> None:
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self.started = self.begin(start)

    def begin(self, function: Any, *arguments: object) -> Future[Any]:
        return self._process.submit(function, *arguments)

    def call(self, function: Any, *arguments: object) -> Any:
        return self.begin(function, *arguments).result()

    def kill(self) -> None:
        self.begin(os.kill, self.started.result(), signal.SIGKILL).exception()
        self._process.shutdown()


def start() -> int:
    torch.zeros(1, dtype=torch.int32, device="cuda").fill_(1).cpu()
    return os.getpid()


def publish(name: str, gib: float, small_tensors: int = 0) -> int:
    global policy
    with ipcrc.region("weights"):
        small = [torch.empty(128, device="cuda") for _ in range(small_tensors)]
        policy = ipcrc.publish(name, small or make_weights(gib))
    torch.cuda.synchronize()
    return sum(tensor.nbytes for tensor in policy.tensors)


def attach(name: str) -> float:
    global policy
    began = time.perf_counter()
    with ipcrc.region("weights"):
        policy = ipcrc.attach(name)
    return time.perf_counter() - began


def close() -> None:
    policy.close()
    ipcrc.empty_cache()


def write() -> None:
    with policy.writing() as version:
        for tensor in policy.tensors:
            tensor.fill_(version + 1000)
    torch.cuda.synchronize()


def check() -> None:
    with policy.reading() as version:
        if any(int(tensor[end]) != version + 999 for tensor in policy.tensors for end in (0, -1)):
            raise RuntimeError("the weights did not come back as they were")


def obey(order: str) -> None:
    getattr(ipcrc, order)("weights")


def backup_bytes() -> int:
    return ipcrc.stats()["backup_bytes"]


def free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def time_link(gib: float) -> dict[str, float]:
    """Seconds for a pinned copy of as many bytes."""
    host = torch.empty(int(min(gib, 1) * GIB), dtype=torch.uint8, pin_memory=True)
    device, times = host.cuda(), gib * GIB / host.nbytes
    out, back = cycles(lambda: host.copy_(device), lambda: device.copy_(host))
    return {"out": out * times, "in": back * times}


def write_nothing(count: int) -> list[float]:
    """Returns when each write began. The readers are waiting by then."""
    times = []
    for _ in range(count):
        time.sleep(0.002)
        times.append(time.monotonic())
        with policy.writing():
            pass
    return times


def follow(count: int) -> dict[int, float]:
    """Returns when each of the next versions was first read."""
    version = first = policy.version
    times = {}
    while version < first + count and policy.wait_newer(version):
        with policy.reading() as version:
            times[version - first - 1] = time.monotonic()
    return times


def time_sleeps(trio: list[Member], nbytes: int, link: dict[str, float]) -> None:
    def everyone(order: str) -> float:
        began = time.perf_counter()
        for answer in [member.begin(obey, order) for member in trio]:
            answer.result()
        return time.perf_counter() - began

    sleeps, wakes, freed = [], [], []
    for _ in range(ROUNDS + 1):
        trio[0].call(write)
        before = trio[0].call(free_bytes)
        sleeps.append(everyone("sleep"))
        freed.append((trio[0].call(free_bytes) - before) / nbytes)
        wakes.append(everyone("wake"))
        trio[1].call(check)
    backups = sum(member.call(backup_bytes) for member in trio) / nbytes
    report("GPU memory freed by three sleeps, over the weights", min(freed), {"all": 1}, 0.99, True)
    report("their backups, over the weights", backups, {}, limit=1.01)
    report("s for their first sleep", sleeps[0], {})
    for name, times, copy in ("sleep", sleeps, "out"), ("wake", wakes, "in"):
        median = statistics.median(times[1:])
        report(f"s for three processes to {name}", median, {"a pinned copy": link[copy]}, 1.25)


def time_turns(trio: list[Member], tensors: int, count: int = 300) -> None:
    readers = [member.begin(follow, count) for member in trio[1:]]
    time.sleep(0.2)
    began, seen = trio[0].call(write_nothing, count), [reader.result() for reader in readers]
    delays = [max(one[i] for one in seen) - began[i] for i in seen[0].keys() & seen[1].keys()]
    name = f"µs until two read an empty write, {tensors:,} tensors"
    report(name, statistics.median(delays) * 1e6, {}, limit=100)


def measure_keep(member: Member, name: str) -> None:
    before = member.call(free_bytes)
    command = [sys.executable, "-m", "torch_ipcrc", "keep", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as keep:
        if not keep.stdout or not keep.stdout.readline():
            raise RuntimeError("keep has failed")
        report(
            "MiB of GPU memory that keep adds",
            (before - member.call(free_bytes)) / 2**20,
            {},
            limit=0,
        )
        keep.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=8)
    parser.add_argument("--large-gib", type=float, default=64, help="for the second attach")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")
    name = f"benchmark of {os.getpid()}"
    *trio, late, second_trainer = members = [Member() for _ in range(5)]
    for member in members:
        member.started.result()
    link = late.call(time_link, options.gib)

    def open_in_trio(gib: float, small_tensors: int) -> int:
        nbytes = trio[0].call(publish, name, gib, small_tensors)
        for engine in trio[1:]:
            engine.call(attach, name)
        return nbytes

    def time_attach(gib: float, limit: float) -> None:
        trio[0].kill()
        report(
            f"ms to attach {gib:g} GiB after a kill", late.call(attach, name) * 1e3, {}, limit=limit
        )
        for member in *trio[1:], late:
            member.call(close)

    open_in_trio(0, 10_000)
    time_turns(trio, 10_000)
    for member in *trio[1:], trio[0]:
        member.call(close)
    time_sleeps(trio, open_in_trio(options.gib, 0), link)
    time_turns(trio, 291)
    measure_keep(late, name)
    time_attach(options.gib, 50)
    trio[0] = second_trainer
    if late.call(free_bytes) < 1.05 * options.large_gib * GIB:
        return print(f"The GPU has no room for {options.large_gib:g} GiB.")
    open_in_trio(options.large_gib, 0)
    time_attach(options.large_gib, 300)


if __name__ == "__main__":
    main()
