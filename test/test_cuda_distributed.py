import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from peers import ROOT, python_environment


def torchrun(allocator):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [ROOT / "test/train_distributed.py", allocator]
    done = subprocess.run(
        command, env=python_environment(), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    [line] = [line for line in done.stdout.splitlines() if line.startswith(f'["{allocator}"')]
    return json.loads(line)[1]


@pytest.mark.gpu
def test_ddp_and_fsdp_on_two_nccl_ranks_have_the_stock_allocators_losses():
    with ThreadPoolExecutor() as threads:
        stock, ours = threads.map(torchrun, ["native", "ipcrc"])
    assert len(ours) == 3 and all(len(losses) == 6 for losses in ours.values())
    assert ours == stock
