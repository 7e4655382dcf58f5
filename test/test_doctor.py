"""python -m torch_ipcrc doctor and build."""

import sys
from pathlib import Path

import pytest
import torch
from peers import run_command

from torch_ipcrc import _native
from torch_ipcrc._cli import _doctor
from torch_ipcrc._compat import _all, _queues, _storages

DOCTOR = [sys.executable, "-m", "torch_ipcrc", "doctor"]


def findings(done):
    return {line[5:18].strip(): (line[:5].strip(), line[18:]) for line in done.stdout.splitlines()}


def test_a_sound_machine_has_nothing_to_fix():
    done = run_command(DOCTOR)
    found = findings(done)
    assert {"torch", "compiler", "driver", "GPU", "huge pages", "pidfds", "limits"} <= set(found)
    assert torch.__version__ in found["torch"][1] and done.stdout.endswith("Nothing to fix.\n")
    assert found["GPU"][0] == ("ok" if torch.cuda.is_available() else "note")
    subjects = [one.what for one in _all.checks()] + [row[0] for row in _native.compat_checks()]
    checked = [line for line in done.stdout.splitlines() if line[5:18].strip().endswith(" check")]
    assert [(line[:5].strip(), line[18:]) for line in checked] == [("ok", one) for one in subjects]
    built = run_command([sys.executable, "-m", "torch_ipcrc", "build"]).stdout.strip()
    assert found["library"] == ("ok", built) and Path(built).is_file()
    assert _doctor._check_lmdb()[1].endswith("KVTensor is compiled")


def test_it_runs_where_the_import_fails_and_names_each_cure():
    command = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", *DOCTOR]
    done = run_command(command, check=False, CXX="false", TORCH_EXTENSIONS_DIR="/dev/null/x")
    to_fix = {name: text for name, (verdict, text) in findings(done).items() if verdict == "FIX"}
    assert done.returncode == 1 and set(to_fix) == {"compiler", "library", "limits"}
    assert "does not compile C++20" in to_fix["compiler"] and "apt install" in to_fix["compiler"]
    assert "Set TORCH_EXTENSIONS_DIR" in to_fix["library"] and "ulimit -n 1024" in to_fix["limits"]


@pytest.fixture
def diagnose(monkeypatch, capsys):
    """Runs the doctor in this process, with only the named checks of the machine."""

    def diagnose(*names):
        monkeypatch.setattr(_doctor, "_CHECKS", {name: _doctor._CHECKS[name] for name in names})
        return _doctor.run(), capsys.readouterr().out

    monkeypatch.setattr(_all, "checks", lambda: [_queues.pool_tasks, _storages.ipc_methods])
    return diagnose


def test_a_bad_setting_is_told_once():
    done = run_command(DOCTOR, check=False, TORCH_IPCRC_LINGER="soon")
    assert (done.returncode, done.stdout.count("TORCH_IPCRC_LINGER='soon' is not valid")) == (1, 1)


def test_a_compiled_library_needs_no_compiler(diagnose, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, said = diagnose("compiler")
    assert status == 0 and "while the compiled library is there" in said


@pytest.mark.parametrize(("version", "text"), [("2.12.1", "has been"), ("2.99.0", "has not been")])
def test_it_says_whether_this_torch_has_been_tried(diagnose, monkeypatch, version, text):
    monkeypatch.setattr(torch, "__version__", version)
    status, said = diagnose("torch")
    assert status == 0 and f"{text} tried" in said


@pytest.mark.parametrize(("check", "status"), [(_queues.pool_tasks, 0), (_storages.ipc_methods, 1)])
def test_a_failed_check_names_its_loss_and_needs_a_fix_only_if_the_import_does(
    diagnose, monkeypatch, check, status
):
    monkeypatch.setitem(vars(check), "failure", "it has moved")
    returned, said = diagnose()
    assert returned == status and f"{check.what}: it has moved. So {check.loss}." in said


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves only a package's metadata, so that importing it would fail."""

    def install(name, version, entry_points=""):
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / "entry_points.txt").write_text(entry_points)

    monkeypatch.syspath_prepend(tmp_path)
    return install


def test_it_names_the_frameworks_that_it_finds(diagnose, install):
    install("megatron_core", "0.21.0")
    install("slime", "0.3.1")
    status, said = diagnose()
    assert "ok   framework    Megatron 0.21.0. " in said and "framework    slime 0.3.1. " in said
    assert status == 0 and said.count("framework") < len(_doctor._FRAMEWORKS)


@pytest.mark.parametrize(
    ("registered", "allowed", "text"),
    [
        (True, None, "ok   framework    vLLM 0.26.0. With TORCH_IPCRC_ENABLE=1, its sleep"),
        (True, "other,torch_ipcrc", "runs on regions"),
        (True, "other", "VLLM_PLUGINS leaves our plug-in out"),
        (False, None, "our plug-in is not installed"),
    ],
)
def test_it_says_whether_vllm_will_load_the_plug_in(
    diagnose, install, monkeypatch, registered, allowed, text
):
    install("vllm", "0.26.0")
    install("torch_ipcrc", "0", "[vllm.general_plugins]\ntorch_ipcrc = a:b" if registered else "")
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if allowed:
        monkeypatch.setenv("VLLM_PLUGINS", allowed)
    status, said = diagnose()
    assert status == 0 and text in said
