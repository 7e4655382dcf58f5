"""Times a window's put beside a plain copy, and its round trip beside the group's send and recv.

    torchrun --nproc-per-node=2 -m tools.benchmarks.windows

With one GPU both ranks share it, and NCCL then goes through sockets.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import torch_ipcrc as ipcrc

from .report import report


def compare(title: str, target: float, repeats: int, **actions: Callable[[], object]) -> None:
    """Prints the median of five rounds, in which the two actions take turns."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    finish = torch.cuda.synchronize if dist.get_backend() == "nccl" else lambda: None
    for _ in range(5):
        for name, action in actions.items():
            action()
            dist.all_reduce(torch.zeros(1))
            finish()
            began = time.perf_counter()
            for _ in range(repeats):
                action()
            finish()
            times[name].append((time.perf_counter() - began) / repeats * 1e6)
            # A barrier on the host: a rank that waited on the GPU would take time from the other.
            with ipcrc.Window() as barrier:
                barrier.tensor_register(torch.zeros(0))
    (baseline, theirs), (_, ours) = ((name, statistics.median(t)) for name, t in times.items())
    if dist.get_rank() == 0:
        report(title, ours, {baseline.replace("_", " "): theirs}, target)


def large_put(mib: int, rank: int) -> None:
    source, local, buffer = (
        ipcrc.empty(mib << 20, dtype=torch.uint8).fill_(rank) for _ in range(3)
    )
    with ipcrc.Window() as window:
        window.tensor_register(buffer)
        compare(
            f"us for a put of {mib} MiB",
            1.1,
            20,
            copy=lambda: rank or local.copy_(source),
            put=lambda: rank or window.put(source, 1),
        )
        assert not buffer.any()


def round_trip(trips: int, rank: int) -> None:
    source, buffer, other = ipcrc.empty(1024).fill_(rank), ipcrc.empty(1024), 1 - rank

    def in_turn(give: Callable[[], object], take: Callable[[], object]) -> Callable[[], object]:
        return (lambda: (give(), take())) if rank == 0 else (lambda: (take(), give()))

    with ipcrc.Window() as window:
        window.tensor_register(buffer)
        compare(
            "us for a round trip of 4 KiB",
            0.5,
            trips,
            send_and_recv=in_turn(
                lambda: dist.send(source, other), lambda: dist.recv(buffer, other)
            ),
            window=in_turn(
                lambda: (window.put(source, other), window.signal(other)),
                lambda: window.wait_signal(other),
            ),
        )
        assert (buffer == other).all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--trips", type=int, default=100)
    arguments = parser.parse_args()
    if os.environ.get("WORLD_SIZE") != "2":
        raise SystemExit("Run this with torchrun --nproc-per-node=2.")
    rank, where = int(os.environ["RANK"]), "the host, with gloo"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if arguments.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        where = torch.cuda.get_device_name()
        if torch.cuda.device_count() == 1:
            where = f"one {where}, so NCCL goes through sockets"
            os.environ.update(
                NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
    torch.set_default_device(arguments.device)
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    if rank == 0:
        print(f"Two ranks on {where}")
    large_put(arguments.mib, rank)
    round_trip(arguments.trips, rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
