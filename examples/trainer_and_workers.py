"""A trainer hands each step's weights to two inference workers, and one of them is killed.

Each step's weights are a snapshot, so that the trainer can go on while the workers use them. The
trainer never frees one: it comes back when its last worker has dropped it, or has died.

Needs transformers. Without a network the model is distilgpt2's architecture with random weights.
"""

import argparse
import copy
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing
import transformers

import torch_ipcrc as ipcrc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# "The quick brown fox jumps over the lazy dog"
TOKENS = [[464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290]]
MIB = 2**20


def load_model() -> transformers.GPT2LMHeadModel:
    try:
        return transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    except OSError:
        print("distilgpt2 can't be downloaded, so its weights are random.")
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))


@torch.no_grad()
def infer(model: transformers.GPT2LMHeadModel) -> torch.Tensor:
    return model.eval()(torch.tensor(TOKENS, device=DEVICE)).logits


def serve(config: transformers.GPT2Config, pipe: Connection) -> None:
    model = transformers.GPT2LMHeadModel(config).to(DEVICE)
    while ticket := pipe.recv():
        # No copy: the model now runs on the trainer's memory, and drops the last snapshot.
        model.load_state_dict(ipcrc.receive(ticket), assign=True)
        pipe.send(infer(model))


class Worker:
    def __init__(self, config: transformers.GPT2Config) -> None:
        context = torch.multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(config, theirs), daemon=True)
        self.process.start()
        theirs.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps

    model = load_model().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    tokens = torch.tensor(TOKENS, device=DEVICE)
    workers = [Worker(model.config), Worker(model.config)]
    sizes = []
    for step in range(1, steps + 1):
        loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        ticket = ipcrc.share(copy.deepcopy(model.state_dict()), readers=len(workers))
        for worker in workers:
            worker.pipe.send(ticket)
        expected = infer(model)
        if not all(torch.equal(worker.pipe.recv(), expected) for worker in workers):
            raise SystemExit(f"At step {step} a worker's logits differ from the trainer's.")

        sizes.append(ipcrc.stats(DEVICE)["allocated_bytes"] // MIB)
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}, equal logits, {sizes[-1]} MiB allocated")
        if step == steps // 2:
            workers[0].process.kill()
            workers[0].process.join()
            workers[0] = Worker(model.config)
            print(f"step {step}: killed a worker while it held the weights, and started another")

    for worker in workers:
        worker.pipe.send(None)
        worker.process.join()
    print(f"Over {steps} steps on {DEVICE}, {min(sizes)} to {max(sizes)} MiB were allocated.")


if __name__ == "__main__":
    main()
