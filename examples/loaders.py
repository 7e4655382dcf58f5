"""Loader processes feed batches through a queue, and exit when they are done.

With stock PyTorch a sender must outlive every CUDA tensor that it has sent. Here the last batches
are still good after all the loaders have gone.
"""

from multiprocessing.queues import Queue

import torch
import torch.multiprocessing

import torch_ipcrc as ipcrc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOADERS, BATCHES = 3, 20


def load(first: int, queue: Queue) -> None:
    for number in range(first, first + BATCHES):
        # On a GPU any tensor will do. On the CPU, empty() chooses our memory over PyTorch's.
        queue.put((number, ipcrc.empty(32, 3, 64, 64, device=DEVICE).fill_(number)))
    # An exit waits 5 s for its messages to be opened. These wait for a trainer of any speed.
    queue.close()
    queue.join_thread()
    ipcrc.drain()


def main() -> None:
    context = torch.multiprocessing.get_context("spawn")
    queue = context.Queue(maxsize=8)
    loaders = [context.Process(target=load, args=(n * BATCHES, queue)) for n in range(LOADERS)]
    for loader in loaders:
        loader.start()

    recent: list[tuple[int, torch.Tensor]] = []
    right = 0
    for _ in range(LOADERS * BATCHES):
        number, batch = queue.get(timeout=120)
        right += bool((batch == number).all())
        recent = [*recent[-3:], (number, batch)]
    print(f"{right} of {LOADERS * BATCHES} batches on {DEVICE} were right.")

    for loader in loaders:
        loader.join()
    intact = sum(bool((batch == number).all()) for number, batch in recent)
    print(f"The loaders exited with {[loader.exitcode for loader in loaders]}.")
    print(f"{intact} of the last {len(recent)} batches have outlived them.")


if __name__ == "__main__":
    main()
