import sys

import pytest
import torch
from peers import run_command


@pytest.mark.no_standin("kernels")
def test_the_demo_shows_the_memory_coming_back():
    done = run_command([sys.executable, "-m", "torch_ipcrc", "demo"])
    assert ("the GPU" if torch.cuda.is_available() else "the host back end") in done.stdout
    rows = [" ".join(line.split()) for line in done.stdout.splitlines() if "MiB" in line]
    assert rows[1] == "It sleeps - 0 128 MiB 0 MiB 0 MiB"
    assert rows[6].startswith("A is killed B 0 128 MiB 128 MiB")
    assert rows[-1] == "The producer empties its cache - 0 0 MiB 0 MiB 0 MiB"
