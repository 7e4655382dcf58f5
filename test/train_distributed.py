"""Run by torchrun: trains a few steps under DDP and both FSDPs, and prints rank 0's losses."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard


def shard_each_layer(model):
    for layer in [*model[::2], model]:
        fully_shard(layer)
    return model


def train(wrap, rank):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    model = wrap(nn.Sequential(*layers).cuda())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    torch.manual_seed(1 + rank)
    for step in range(6):
        x = torch.randn(64 + 32 * step, 1024, device="cuda")
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    rank = int(os.environ["RANK"])
    # NCCL lets two ranks share a GPU only if it takes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if sys.argv[1] == "ipcrc":
        import torch_ipcrc  # noqa: F401
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    wraps = nn.parallel.DistributedDataParallel, FullyShardedDataParallel, shard_each_layer
    losses = {wrap.__name__: train(wrap, rank) for wrap in wraps}
    if rank == 0:
        print(json.dumps([torch.cuda.get_allocator_backend(), losses]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
