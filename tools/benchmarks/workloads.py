"""Real programs for a GPU. Each returns a number that depends on all of its work.

They need transformers and torchvision, and no network: the weights are random.
"""

import importlib.util
import random
from collections.abc import Callable, Iterable
from typing import Any

import torch


def llama(layers: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.backends.cuda.enable_cudnn_sdp(False)
    config = LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=layers, num_attention_heads=16
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(config).bfloat16()


def training() -> float:
    """A decoder under AdamW, with a new sequence length at each step."""
    model, lengths = llama(24), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(41):
        tokens = torch.randint(32000, (8, lengths.randrange(128, 2048)), device="cuda")
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def generation() -> float:
    """Batches of prompts, each with a KV cache that grows by a token at each step."""
    model, sizes = llama(8).eval(), random.Random(0)
    for _ in range(4):
        shape = sizes.randrange(16, 64), sizes.randrange(64, 768)
        prompts = torch.randint(32000, shape, device="cuda")
        tokens = model.generate(prompts, min_new_tokens=96, max_new_tokens=96, pad_token_id=0)
    return tokens.float().mean().item()


def convolutions() -> float:
    """ResNet-50 in mixed precision, on images of several sizes."""
    from torchvision.models import resnet50

    model, sides = resnet50().cuda(), random.Random(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(16):
        side = sides.choice([160, 192, 224, 256])
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(96, 3, side, side, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def streams() -> float:
    """A server that takes requests of any size on four streams in turn."""
    model, sizes = llama(4).eval(), random.Random(0)
    lanes = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    for request in range(120):
        with torch.cuda.stream(lanes[request % 4]):
            shape = sizes.randrange(1, 24), sizes.randrange(32, 1536)
            logits = model(torch.randint(32000, shape, device="cuda")).logits
        if request % 4 == 3:
            logits.sum().item()
    torch.cuda.synchronize()
    return logits[0, 0].float().std().item()


WORKLOADS: dict[str, Callable[[], float]] = {
    run.__name__: run for run in (training, generation, convolutions, streams)
}


def module_of(workload: str) -> str:
    """The module that defines the workload's model."""
    if workload == "convolutions":
        return "torchvision.models"
    return "transformers.models.llama.modeling_llama"


def runnable(workloads: Iterable[str]) -> list[str]:
    """Leaves out those whose package is missing, and says so."""
    kept = []
    for workload in workloads:
        package = module_of(workload).partition(".")[0]
        if importlib.util.find_spec(package):
            kept.append(workload)
        else:
            print(f"{workload} is left out, since it needs {package}: pip install '.[benchmark]'")
    return kept
