"""Compares our cuBLAS workspaces with PyTorch's on a GPU: memory, and a small product's time."""

import threading
import time
from functools import partial

import torch

from .report import report
from .side_by_side import Figures, keep_to_one_core, measure, started

MIB = 2**20


def memory_of_threads(rounds: int) -> Figures:
    x, streams = torch.randn(256, 256, device="cuda"), [torch.cuda.Stream() for _ in range(32)]
    everyone = threading.Barrier(8)

    def work() -> None:
        torch.cuda.synchronize()
        for stream in streams * rounds:
            with torch.cuda.stream(stream):
                x @ x
        everyone.wait()

    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.empty_cache()
    name = f"8 threads, {rounds} x 32 streams"
    return {
        f"peak MiB, {name}": torch.cuda.max_memory_reserved() / MIB,
        f"MiB after empty_cache, {name}": torch.cuda.memory_reserved() / MIB,
    }


def time_of_a_product(stream_count: int) -> Figures:
    x = torch.randn(64, 64, device="cuda")
    streams = [torch.cuda.Stream() for _ in range(stream_count)]

    def multiply(count: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for stream in streams * (count // stream_count):
            torch.cuda.set_stream(stream)
            x @ x
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / count * 1e6

    multiply(128)
    return {f"us for a 64 x 64 product, {stream_count} stream(s) in turn": multiply(512)}


def main() -> None:
    # The second stock process shows how far two processes differ by chance.
    with started({"native": "", "native again": ""}) as processes:
        # In the longest run, threads earn more workspaces to keep.
        for rounds in 1, 8, 64:
            for name, ours, stock in measure(processes, partial(memory_of_threads, rounds), 1):
                target, limit = (1 / 5, None) if "peak" in name else (None, 64)
                report(name, ours, stock, target, limit=limit)
        keep_to_one_core(processes)
        for streams in 1, 4, 32:
            for name, ours, stock in measure(processes, partial(time_of_a_product, streams), 31):
                report(name, ours, stock, 1.02)


if __name__ == "__main__":
    main()
