import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from peers import ROOT, run_command, torchrun


def losses_with(allocator):
    done = run_command(
        [sys.executable, *torchrun(2), ROOT / "test/train_distributed.py", allocator]
    )
    [line] = [line for line in done.stdout.splitlines() if line.startswith(f'["{allocator}"')]
    return json.loads(line)[1]


@pytest.mark.gpu
def test_ddp_and_fsdp_on_two_nccl_ranks_have_the_stock_allocators_losses():
    with ThreadPoolExecutor() as threads:
        stock, ours = threads.map(losses_with, ["native", "ipcrc"])
    assert len(ours) == 3 and all(len(losses) == 6 for losses in ours.values())
    assert ours == stock
