"""Trains an embedding table that is four times the memory that this process allows itself.

The model is a logistic regression on the sum of a few embeddings. Each step looks up its rows, and
adds their gradients back. Any number of threads or processes could do so at once.
"""

import argparse
import re
import resource
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from torch_ipcrc import KVTensor

WIDTH, BATCH, IDS_PER_SAMPLE, LEARNING_RATE = 128, 512, 4, 2.0


def allow_more_memory(mib: int) -> None:
    """The limit is on the process's own memory. The kernel caches the table in whatever is free."""
    kib = int(re.findall(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    resource.setrlimit(resource.RLIMIT_DATA, (kib * 2**10 + mib * 2**20, resource.RLIM_INFINITY))


def train_step(table: KVTensor) -> float:
    # As in real data, a few ids are common and most are rare. Odd ids vote for the label.
    ranks = (len(table) ** torch.rand(BATCH, IDS_PER_SAMPLE, dtype=torch.float64) ** 2).long()
    ids = ranks * 1_000_003 % len(table)
    labels = (2 * (ids % 2).sum(1) > IDS_PER_SAMPLE).float()

    rows = F.embedding(ids, table).requires_grad_()
    loss = F.binary_cross_entropy_with_logits(rows.sum((1, 2)) / WIDTH**0.5, labels)
    loss.backward()
    table.index_add_(0, ids, rows.grad, alpha=-LEARNING_RATE)
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the table")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--folder", help="where the table goes, which should be on a disk")
    options = parser.parse_args()
    torch.manual_seed(0)
    # Each of torch's threads has a stack, which would count against the limit.
    torch.set_num_threads(1)

    shape = options.mib * 2**20 // (4 * WIDTH), WIDTH
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        KVTensor(folder, shape, shards=4) as table,
    ):
        # The first backward pass loads libraries and starts threads.
        train_step(table)
        allow_more_memory(options.mib // 4)
        try:
            torch.empty(shape)
        except RuntimeError:
            print(f"A tensor of {options.mib} MiB does not fit in {options.mib // 4} MiB.")
        for start in range(0, len(table), 2048):
            table.set_range(0, start, 2048, torch.randn(2048, WIDTH) * 0.01)
        losses = [train_step(table) for _ in range(options.steps)]
        print(f"A table does. Its loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")


if __name__ == "__main__":
    main()
