"""Compares how much idle memory the allocators keep on a GPU, `cudaMallocAsync` among them.

Sizes are what the driver has given out, since that back end's own statistics leave some out. So
nothing else may use the GPU meanwhile. A time is the best of the rounds, and a size the worst.
"""

import argparse
import gc
import random
import time
from collections.abc import Sequence

import torch

from .report import report
from .side_by_side import Figures, keep_to_one_core, measure, started
from .workloads import llama, runnable

MIB = 2**20
BASELINES = {
    "native": "",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
SERVER_MIB, SERVER_SECONDS = "MiB for requests on four streams", "s for requests on four streams"
NEW_STREAMS = "new streams, eighth round over first"
OFFLOAD = "MiB idle after an offload"


def free_mib() -> float:
    return torch.cuda.mem_get_info()[0] / MIB


def free_mib_when_emptied() -> float:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return free_mib()


@torch.no_grad()
def serve() -> Figures:
    """Thirty batches of four requests of any size, each on a stream of its own."""
    model, sizes = llama(4).eval(), random.Random(0)
    lanes = [torch.cuda.Stream() for _ in range(4)]
    least = before = free_mib_when_emptied()
    began = time.perf_counter()
    for _ in range(30):
        for lane in lanes:
            with torch.cuda.stream(lane):
                shape = sizes.randrange(1, 24), sizes.randrange(32, 1536)
                model(torch.randint(32000, shape, device="cuda"))
        least = min(least, free_mib())
        torch.cuda.synchronize()
    return {SERVER_SECONDS: time.perf_counter() - began, SERVER_MIB: before - least}


def copy_on_new_streams() -> Figures:
    """As a program does that makes its streams anew for each update of its weights."""
    before, taken = free_mib_when_emptied(), []
    for _ in range(8):
        buffers = []
        for _ in range(2):
            with torch.cuda.stream(torch.cuda.Stream()):
                buffers.append(torch.empty(128 * MIB, dtype=torch.uint8, device="cuda").zero_())
        taken.append(before - free_mib())
        buffers.clear()
        torch.cuda.synchronize()
    return {NEW_STREAMS: taken[-1] / taken[0]}


def offload() -> Figures:
    """A trainer leaves the GPU and empties its cache, but keeps a small result of each step."""
    before = free_mib_when_emptied()
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(8)))
    optimizer, results = torch.optim.AdamW(model.parameters()), []
    for rows in 6000, 4000, 7000, 5000:
        output = model(torch.randn(rows, 4096, device="cuda"))
        results.append(output.detach()[:, :128].clone())
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    del model, optimizer, output
    taken = before - free_mib_when_emptied()
    return {OFFLOAD: taken - sum(result.nbytes for result in results) / MIB}


def summary(name: str, rounds: Sequence[float]) -> float:
    # The first round loads kernels, which takes time and memory.
    return (min if name == SERVER_SECONDS else max)(rounds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="after one that is not counted")
    rounds = 1 + parser.parse_args().rounds
    with started(BASELINES) as processes:
        keep_to_one_core(processes)
        if runnable(["streams"]):
            for name, ours, others in measure(processes, serve, rounds, summary):
                report(name, ours, others, 0.9 if name == SERVER_MIB else 1.02)
        for job, limit in (copy_on_new_streams, 1), (offload, 32):
            for name, ours, others in measure(processes, job, rounds, summary):
                report(name, ours, others, limit=limit)


if __name__ == "__main__":
    main()
