"""The programs in examples/, as a user would run them."""

import re
import sys

import pytest
import torch
from peers import ROOT, run_command

pytestmark = pytest.mark.no_standin("kernels")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def output_of(example, *arguments, **environment):
    return run_command([sys.executable, ROOT / "examples" / example, *arguments], **environment)


@pytest.mark.slow
def test_workers_follow_a_trainer_with_flat_memory():
    pytest.importorskip("transformers")
    # On two cores a step takes seconds.
    steps = 50 if DEVICE == "cuda" else 2
    done = output_of("trainer_and_workers.py", f"--steps={steps}", HF_HUB_OFFLINE="1")
    out = done.stdout
    assert "Traceback" not in done.stderr
    assert "killed the trainer; 2 workers refused its half update" in out
    sizes = re.search(rf"{steps} steps on {DEVICE}.* had (\d+) to (\d+) MiB.* asleep (\d+)", out)
    least, most, asleep = map(int, sizes.groups())
    # The weights have 312 MiB, so a second copy would show.
    assert least >= 312 and most - least < 150 and asleep == 0


def test_batches_outlive_their_loaders():
    done = output_of("loaders.py")
    assert done.stdout.splitlines() == [
        f"60 of 60 batches on {DEVICE} were right.",
        "The loaders exited with [0, 0, 0].",
        "4 of the last 4 batches have outlived them.",
    ]
    assert done.stderr == ""


@pytest.mark.slow
def test_a_killed_ray_actor_gives_its_weights_back():
    pytest.importorskip("ray")
    out = output_of("ray_actors.py").stdout
    assert "The workers see [1.0, 1.0]" in out and "released: True" in out
    assert re.findall(r"(\d+) MiB shared", out) == ["64", "32"]


def test_a_table_that_is_larger_than_memory_learns(tmp_path):
    out = output_of("large_table.py", "--mib=192", "--steps=30", f"--folder={tmp_path}").stdout
    assert "A tensor of 192 MiB does not fit in 48 MiB." in out
    first, last = map(float, re.search(r"from (\S+) to (\S+)\.", out).groups())
    assert last < 0.8 * first
