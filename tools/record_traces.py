"""Records what real programs allocate on a GPU, for tools/replay_traces to tune the heap with.

Each workload runs twice under the stock allocator, without and with expandable segments. Its trace
keeps the peaks of both runs, as the baselines.

A trace is xz-compressed text. The first line has three peaks in bytes: allocated, reserved, and
reserved with expandable segments. Each other line is `+ BYTES STREAM`, or `- AGE`, which frees the
block that was allocated AGE allocations ago.
"""

import argparse
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from benchmarks.workloads import WORKLOADS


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
