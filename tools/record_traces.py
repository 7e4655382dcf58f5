"""Records what real programs allocate on a GPU, for tools/replay_traces to tune the heap with.

Each workload runs twice under the stock allocator, without and with expandable segments. Its trace
keeps the peaks of both runs, as the baselines. Needs transformers and torchvision.

A trace is xz-compressed text. The first line has three peaks in bytes: allocated, reserved, and
reserved with expandable segments. Each other line is `+ BYTES STREAM`, or `- AGE`, which frees the
block that was allocated AGE allocations ago.
"""

import argparse
import json
import lzma
import os
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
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


def training() -> None:
    """A decoder under AdamW, with a new sequence length at each step."""
    model, lengths = llama(24), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(41):
        tokens = torch.randint(32000, (8, lengths.randrange(128, 2048)), device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def generation() -> None:
    """Batches of prompts, each with a KV cache that grows by a token at each step."""
    model, sizes = llama(8).eval(), random.Random(0)
    for _ in range(4):
        shape = sizes.randrange(16, 64), sizes.randrange(64, 768)
        prompts = torch.randint(32000, shape, device="cuda")
        model.generate(prompts, min_new_tokens=96, max_new_tokens=96, pad_token_id=0)


def convolutions() -> None:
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


@torch.no_grad()
def streams() -> None:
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


WORKLOADS: dict[str, Callable[[], None]] = {
    run.__name__: run for run in (training, generation, convolutions, streams)
}


def run_here(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.cuda.memory._record_memory_history(context=None, max_entries=10_000_000)
    WORKLOADS[name]()
    lines, born, count = [], {}, 0
    numbers: dict[int, int] = {}
    for event in torch.cuda.memory._snapshot()["device_traces"][0]:
        if event["action"] == "alloc":
            born[event["addr"]] = count = count + 1
            lines.append(f"+ {event['size']} {numbers.setdefault(event['stream'], len(numbers))}")
        elif event["action"] == "free_completed":
            lines.append(f"- {count - born.pop(event['addr'])}")
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return {"peaks": peaks, "lines": lines}


def run_in_child(name: str, settings: str) -> Any:
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings}
    command = [sys.executable, __file__, "--child", name]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--into", type=Path, default=Path(__file__).with_name("traces"))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print(json.dumps(run_here(arguments.workload)))
    plain = run_in_child(arguments.workload, "")
    expandable = run_in_child(arguments.workload, "expandable_segments:True")
    header = f"{expandable['peaks'][0]} {plain['peaks'][1]} {expandable['peaks'][1]}"
    text = "\n".join([header, *plain["lines"], ""])
    (arguments.into / f"{arguments.workload}.xz").write_bytes(lzma.compress(text.encode()))
    print(arguments.workload, header)


if __name__ == "__main__":
    main()
