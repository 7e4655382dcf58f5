"""The programs in examples/, as a user would run them."""

import re
import sys

import pytest
import torch
from peers import ROOT, run_command

pytestmark = pytest.mark.no_standin("kernels")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def output_of(example, *arguments):
    return run_command([sys.executable, ROOT / "examples" / example, *arguments])


def test_workers_follow_a_trainer_with_flat_memory():
    pytest.importorskip("transformers")
    # On two cores a step takes seconds.
    steps = 50 if DEVICE == "cuda" else 6
    out = output_of("trainer_and_workers.py", f"--steps={steps}").stdout
    assert "killed a worker" in out
    least, most = map(
        int, re.search(rf"{steps} steps on {DEVICE}, (\d+) to (\d+) MiB", out).groups()
    )
    # A snapshot has 312 MiB. On a GPU the workers' drop of the last one may still be on its way.
    assert least >= 312 and most - least <= (320 if DEVICE == "cuda" else 0)


def test_batches_outlive_their_loaders():
    done = output_of("loaders.py")
    assert done.stdout.splitlines() == [
        f"60 of 60 batches on {DEVICE} were right.",
        "The loaders exited with [0, 0, 0].",
        "4 of the last 4 batches have outlived them.",
    ]
    assert done.stderr == ""


def test_a_killed_ray_actor_gives_its_weights_back():
    pytest.importorskip("ray")
    out = output_of("ray_actors.py").stdout
    assert "The workers see [1.0, 1.0]" in out and "released: True" in out
    assert re.findall(r"(\d+) MiB shared", out) == ["64", "32"]
