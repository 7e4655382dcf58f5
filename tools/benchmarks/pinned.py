"""Compares the pinned allocator with PyTorch's on a GPU, as it comes and as it is fastest."""

import time

import torch

from .process_memory import resident
from .report import report
from .side_by_side import Figures, measure, started

MIB, GIB = 2**20, 2**30
TUNED = (
    "pinned_use_background_threads:True,pinned_use_cuda_host_register:True,"
    "pinned_num_register_threads:8"
)


def pin(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)


def first_pinning() -> Figures:
    torch._C._host_emptyCache()
    pin(1)
    before, began = resident(), time.perf_counter()
    held = [pin(130 * MIB) for _ in range(8)]
    seconds, grown = time.perf_counter() - began, resident() - before
    asked = sum(tensor.nbytes for tensor in held)
    held.clear()
    torch._C._host_emptyCache()
    return {"first pinning, GiB/s": asked / GIB / seconds, "resident / asked": grown / asked}


def staging() -> Figures:
    target, waits = torch.empty(65536, dtype=torch.uint8, device="cuda"), []
    first = time.perf_counter()
    for _ in range(10_000):
        began = time.perf_counter()
        block = pin(target.nbytes)
        waits.append(time.perf_counter() - began)
        target.copy_(block, non_blocking=True)
        del block
    torch.cuda.synchronize()
    whole = time.perf_counter() - first
    waits.sort()
    return {
        "us to allocate 64 KiB, median": waits[len(waits) // 2] * 1e6,
        "us to allocate 64 KiB, 99th percentile": waits[len(waits) * 99 // 100] * 1e6,
        "us to allocate, copy and free it": whole / len(waits) * 1e6,
    }


def copies() -> Figures:
    host = pin(256 * MIB).zero_()
    device = host.cuda()
    figures = {}
    for name, target, source in ("to", device, host), ("from", host, device):
        began = time.perf_counter()
        for _ in range(4):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        figures[f"copies {name} the GPU, GiB/s"] = 1 / (time.perf_counter() - began)
    return figures


def main() -> None:
    targets = {"first pinning": 1.3, "99th": 1, "copies": 1}
    with started({"native": "", "tuned": TUNED}) as processes:
        for job, rounds in (first_pinning, 3), (staging, 5), (copies, 5):
            for name, ours, stock in measure(processes, job, rounds):
                target = next((bound for word, bound in targets.items() if word in name), None)
                limit = 1.02 if "resident" in name else None
                report(name, ours, stock, target, higher_is_better="GiB/s" in name, limit=limit)
                if "first pinning" in name:
                    native = {"native": stock["native"]}
                    report(f"{name}, beside native", ours, native, 2, higher_is_better=True)


if __name__ == "__main__":
    main()
