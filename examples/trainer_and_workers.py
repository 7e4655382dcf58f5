"""A trainer and two inference workers have one copy of the weights, and take turns on one device.

Whoever is not at work is asleep. The workers replay one CUDA graph throughout. Half way, the
trainer is killed in the middle of an update, and a new one goes on from the last checkpoint.

Needs transformers. Without a network the model is distilgpt2's architecture with random weights,
and HF_HUB_OFFLINE=1 saves a minute of retries.
"""

import argparse
import os
import signal
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.multiprocessing
from transformers import GPT2Config, GPT2LMHeadModel

import torch_ipcrc as ipcrc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# "The quick brown fox jumps over the lazy dog"
TOKENS = [[464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290]]
MIB = 2**20


def load_model() -> GPT2LMHeadModel:
    try:
        return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    except OSError:
        print("distilgpt2 can't be downloaded, so its weights are random.")
        return GPT2LMHeadModel(GPT2Config(n_layer=6))


def attach_model(name: str) -> tuple[GPT2LMHeadModel, ipcrc.Publication]:
    with ipcrc.region("weights"):
        policy = ipcrc.attach(name, timeout=None)
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config.from_dict(policy.tensors["config"]))
    # No copy: the model runs on the published memory.
    model.load_state_dict(policy.tensors["weights"], assign=True)
    model.tie_weights()
    return model, policy


def make_inference(model: GPT2LMHeadModel) -> Callable[[], torch.Tensor]:
    tokens = torch.tensor(TOKENS, device=DEVICE)
    # With these two given, the model asks the GPU nothing, and so can be captured.
    positions = torch.arange(tokens.numel(), device=DEVICE)[None]
    mask = torch.where(positions <= positions.T, 0.0, -torch.inf)[None, None]

    @torch.no_grad()
    def infer() -> torch.Tensor:
        output = model.eval()(tokens, attention_mask=mask, position_ids=positions, use_cache=False)
        return output.logits[0, -1, :64]

    return infer


def as_graph(infer: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    infer()
    with torch.cuda.graph(graph):
        logits = infer()
    return lambda: (graph.replay(), logits)[1]


class Trainer:
    def __init__(self, name: str, checkpoint: str) -> None:
        self.checkpoint = checkpoint
        if os.path.exists(checkpoint):
            self.model, self.policy = attach_model(name)
            with self.policy.writing():
                self.model.load_state_dict(torch.load(checkpoint, map_location="cpu"))
        else:
            with ipcrc.region("weights"):
                self.model = load_model().to(DEVICE)
                contents = {
                    "config": self.model.config.to_dict(),
                    "weights": self.model.state_dict(),
                }
                self.policy = ipcrc.publish(name, contents)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        self.infer = make_inference(self.model)

    def step(self) -> tuple[float, list[float]]:
        tokens = torch.tensor(TOKENS, device=DEVICE)
        loss = self.model.train()(tokens, labels=tokens).loss
        loss.backward()
        with self.policy.writing():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item(), self.infer().tolist()

    def crash(self) -> None:
        torch.save(self.model.state_dict(), self.checkpoint)
        with self.policy.writing(), torch.no_grad():
            next(self.model.parameters()).zero_()
            os.kill(os.getpid(), signal.SIGKILL)


class Worker:
    def __init__(self, name: str) -> None:
        model, self.policy = attach_model(name)
        # A graph does not keep its inputs alive, and this does.
        self.eager = make_inference(model)
        self.infer = as_graph(self.eager) if DEVICE == "cuda" else self.eager

    def step(self) -> list[float] | None:
        try:
            with self.policy.reading():
                return self.infer().tolist()
        except ipcrc.IncompleteUpdateError:
            return None


def mapped_mib() -> int:
    stats = ipcrc.stats(DEVICE)
    return (stats["reserved_bytes"] + stats["imported_bytes"]) // MIB


def serve(pipe: Connection, role: Callable[..., object], *arguments: str) -> None:
    """Wakes for each order, and answers once it is asleep again."""
    player, result = role(*arguments), None
    while True:
        awake = mapped_mib()
        ipcrc.sleep(device=DEVICE)
        pipe.send((result, awake, mapped_mib()))
        try:
            order = pipe.recv()
        except EOFError:
            return
        ipcrc.wake(device=DEVICE)
        result = getattr(player, order)()


class Process:
    def __init__(self, role: Callable[..., object], *arguments: str) -> None:
        context = torch.multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, role, *arguments), daemon=True).start()
        theirs.close()
        self.awake_mib = self.asleep_mib = 0

    def answer(self) -> Any:
        result, self.awake_mib, self.asleep_mib = self.pipe.recv()
        return result

    def ask(self, order: str) -> Any:
        self.pipe.send(order)
        return self.answer()


def main(steps: int, checkpoint: str) -> None:
    name = f"policy of {os.getpid()}"
    trainer, workers = Process(Trainer, name, checkpoint), [Process(Worker, name) for _ in range(2)]
    for process in trainer, *workers:
        process.answer()
    awake, asleep = [], []
    for step in range(1, steps + 1):
        loss, expected = trainer.ask("step")
        for worker in workers:
            torch.testing.assert_close(worker.ask("step"), expected, rtol=1e-5, atol=1e-4)
        awake.append(max(process.awake_mib for process in (trainer, *workers)))
        asleep.append(sum(process.asleep_mib for process in (trainer, *workers)))
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}, equal logits, at most {awake[-1]} MiB in use")
        if step == steps // 2:
            try:
                trainer.ask("crash")
            except EOFError:
                refused = sum(worker.ask("step") is None for worker in workers)
            print(f"step {step}: killed the trainer; {refused} workers refused its half update")
            trainer = Process(Trainer, name, checkpoint)
            trainer.answer()
    print(
        f"Over {steps} steps on {DEVICE}, the one that was awake had {min(awake)} to {max(awake)} "
        f"MiB, and those asleep {max(asleep)}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().steps, f"{folder}/checkpoint.pt")
