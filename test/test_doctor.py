"""python -m torch_ipcrc doctor and build."""

import sys
from pathlib import Path

import pytest
import torch
from peers import run_command

DOCTOR = [sys.executable, "-m", "torch_ipcrc", "doctor"]


def findings(done):
    return {line[5:18].strip(): (line[:5].strip(), line[18:]) for line in done.stdout.splitlines()}


def test_a_sound_machine_has_nothing_to_fix():
    done = run_command(DOCTOR)
    found = findings(done)
    assert {"torch", "compiler", "driver", "GPU", "huge pages", "pidfds", "limits"} <= set(found)
    assert torch.__version__ in found["torch"][1] and done.stdout.endswith("Nothing to fix.\n")
    assert found["GPU"][0] == ("ok" if torch.cuda.is_available() else "note")
    built = run_command([sys.executable, "-m", "torch_ipcrc", "build"]).stdout.strip()
    assert found["library"] == ("ok", built) and Path(built).is_file()


def test_it_runs_where_the_import_fails_and_names_each_cure():
    command = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", *DOCTOR]
    done = run_command(command, check=False, CXX="false", TORCH_EXTENSIONS_DIR="/dev/null/x")
    to_fix = {name: text for name, (verdict, text) in findings(done).items() if verdict == "FIX"}
    assert done.returncode == 1 and set(to_fix) == {"compiler", "library", "limits"}
    assert "does not compile C++20" in to_fix["compiler"] and "apt install" in to_fix["compiler"]
    assert "Set TORCH_EXTENSIONS_DIR" in to_fix["library"] and "ulimit -n 1024" in to_fix["limits"]


@pytest.mark.parametrize(
    ("setting", "status", "text"),
    [
        ({"TORCH_IPCRC_LINGER": "soon"}, 1, "TORCH_IPCRC_LINGER='soon' is not valid"),
        ({"CXX": "no-such-compiler"}, 0, "while the compiled library is there"),
    ],
)
def test_a_fault_is_told_once(setting, status, text):
    done = run_command(DOCTOR, check=False, **setting)
    assert (done.returncode, done.stdout.count(text)) == (status, 1)
