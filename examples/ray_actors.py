"""Hands weights between Ray actors on one machine, with a ticket as an ordinary argument.

Ray's object store carries only the ticket's few hundred bytes. Needs ray.
"""

import os

import ray
import torch

import torch_ipcrc as ipcrc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# So that all three actors see the same GPU.
actor = ray.remote(num_cpus=0, num_gpus=0.3 if DEVICE == "cuda" else 0)


@actor
class Trainer:
    def publish(self, value: float, readers: int) -> ipcrc.Ticket:
        weights = {f"layer{n}": torch.full((1024, 1024), value, device=DEVICE) for n in range(8)}
        return ipcrc.share(weights, readers)

    def mib_shared(self) -> int:
        return sum(block.nbytes for block in ipcrc.holders()) >> 20

    def wait_released(self, ticket: ipcrc.Ticket) -> bool:
        return ticket.wait_released(timeout=60)


@actor
class Worker:
    def take(self, ticket: ipcrc.Ticket) -> float:
        self.weights = ipcrc.receive(ticket)
        return self.weights["layer7"].mean().item()


def main() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    trainer, victim, survivor = Trainer.remote(), Worker.remote(), Worker.remote()

    first = ray.get(trainer.publish.remote(1.0, readers=2))
    print("The workers see", ray.get([worker.take.remote(first) for worker in (victim, survivor)]))

    second = trainer.publish.remote(2.0, readers=1)
    print("One moves on, and sees", ray.get(survivor.take.remote(second)))
    print(f"The trainer has {ray.get(trainer.mib_shared.remote())} MiB shared.")

    ray.kill(victim)
    released = ray.get(trainer.wait_released.remote(first))
    print(f"The other is killed. Its weights were released: {released}.")
    print(f"The trainer has {ray.get(trainer.mib_shared.remote())} MiB shared.")
    ray.shutdown()


if __name__ == "__main__":
    main()
