"""The wheel, the source package and a git URL, each in a new environment, and the entry point."""

import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import textwrap
import venv
import zipfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from peers import ROOT, filled, run_command, torchrun

import torch_ipcrc as ipcrc

# The name `build` alone would find the folder of that name in the checkout.
pytest.importorskip("build.util")
# No file of the project names it.
NEW_PACKAGE = "torch_ipcrc/_sharing/nested/__init__.py"


class Environment:
    """Borrows torch, and knows nothing of the checkout."""

    def __init__(self, folder, requirement):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        borrowed = [*site.getsitepackages(), *(p for p in sys.path if p.endswith("-packages"))]
        (self.packages / "borrowed.pth").write_text("\n".join(borrowed))
        options = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
        self.run("-m", "pip", "install", "--no-compile", *options, requirement)

    def files(self):
        """What was installed, less bytecode and pip's own records."""
        return {
            path.relative_to(self.packages): path.read_bytes()
            for path in self.packages.rglob("*.*")
            if path.is_file()
            and path.suffix != ".pyc"
            and (path.parent.suffix != ".dist-info" or path.name == "entry_points.txt")
        }

    def run(self, *arguments, **environment):
        return run_command([self.python, *arguments], cwd=self.folder, PYTHONPATH="", **environment)

    def run_source(self, source, **environment):
        return self.run("-c", textwrap.dedent(source), **environment)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in "csrc", "torch_ipcrc":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "_torch_ipcrc_entry.py", "pyproject.toml", "README.md", "setup.py":
        shutil.copy(ROOT / name, folder)
    (folder / NEW_PACKAGE).parent.mkdir()
    (folder / NEW_PACKAGE).touch()
    return folder


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """The wheel is built from the source package."""
    folder = tmp_path_factory.mktemp("dist")
    run_command(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone],
        cwd=folder,
        PYTHONPATH="",
    )
    return folder


@pytest.fixture(scope="module")
def installed(dist, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel"), *dist.glob("*.whl"))


def test_the_wheel_has_every_module_and_the_types_and_runs_the_demo(dist, installed):
    names = set(zipfile.ZipFile(*dist.glob("*-py3-none-any.whl")).namelist())
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("torch_ipcrc/**/*.py")}
    assert modules | {NEW_PACKAGE, "torch_ipcrc/py.typed", "torch_ipcrc/_native.pyi"} <= names
    done = installed.run("-m", "torch_ipcrc", "demo")
    # A library is keyed by every source file, so one that is missing would mean another compile.
    assert "All the memory came back." in done.stdout and "compiling" not in done.stderr
    where = installed.run_source(
        "import importlib.util as u; print(u.find_spec('torch_ipcrc').origin)"
    )
    assert Path(where.stdout.strip()).is_relative_to(installed.packages)


def test_the_wheel_and_the_source_package_have_the_cpp_at_every_depth(dist):
    files = {str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*.*")}
    assert any(name.count("/") >= 3 for name in files)
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel, tarfile.open(*dist.glob("*.gz")) as source:
        for names in wheel.namelist(), source.getnames():
            assert files <= {name.partition("/")[2] for name in names}


def test_the_source_package_installs_what_the_wheel_does(dist, installed, tmp_path):
    assert Environment(tmp_path, *dist.glob("*.tar.gz")).files() == installed.files()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_what_the_wheel_does(clone, installed, tmp_path):
    repository = shutil.copytree(
        clone, tmp_path / "repository", ignore=shutil.ignore_patterns("*.egg-info")
    )
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
        subprocess.run([*git, *command], check=True, capture_output=True)
    environment = Environment(tmp_path / "environment", f"git+file://{repository}")
    assert environment.files() == installed.files()


STATE = """
    import sys, torch
    ipcrc = sys.modules.get("torch_ipcrc")
    sys.stdout.write(f"{ipcrc is not None} {bool(ipcrc and ipcrc.is_installed())}\\n")
    """
ENABLED = f"True {torch.version.cuda is not None}\n"


@pytest.mark.parametrize("first", ["torch.multiprocessing", "torch_ipcrc"])
def test_the_setting_switches_it_on(installed, first):
    source = f"import {first}" + textwrap.dedent(STATE)
    assert installed.run_source(source, TORCH_IPCRC_ENABLE="True").stdout == ENABLED


def test_the_setting_reaches_every_rank_of_torchrun(installed):
    script = installed.folder / "train.py"
    script.write_text(textwrap.dedent(STATE))
    done = installed.run(*torchrun(2), script, TORCH_IPCRC_ENABLE=1)
    assert done.stdout == 2 * ENABLED


def test_unless_it_is_switched_on_nothing_is_imported_and_no_variable_breaks_torch(installed):
    assert installed.run_source(STATE).stdout == "False False\n"
    done = installed.run_source(STATE, TORCH_IPCRC_ENABLE="False", TORCH_IPCRC_LINGR="x")
    assert done.stdout == "False False\n" and "torch_ipcrc" not in done.stderr
    done = installed.run_source(STATE, TORCH_IPCRC_ENABLE="maybe")
    assert done.stdout == "False False\n" and "ENABLE='maybe' is not valid" in done.stderr


@pytest.mark.no_standin("kernels")
def test_a_process_that_meets_a_handle_opens_it_and_installs_nothing(installed, device):
    tensor = filled(7, device)
    items = tensor.untyped_storage()._share_cuda_()
    opening = (
        f"torch.tensor([], dtype=torch.int32).set_(torch.UntypedStorage._new_shared_cuda(*{items}))"
    )
    if device == "cuda":
        message = ForkingPickler.dumps(tensor)
        opening = f"pickle.loads({bytes(message)})"
    done = installed.run_source(
        f"""
        import pickle, sys, torch
        opened = [{opening} for _ in range(2)]
        assert all((tensor == 7).all() for tensor in opened)
        assert not sys.modules["torch_ipcrc"].is_installed()
        """,
        PYTHONWARNINGS="error:torch_ipcrc",
    )
    assert "torch_ipcrc" not in done.stderr
    assert ipcrc.holders()[0].unopened == (device == "cuda")


def test_vllms_entry_point_imports_nothing_unless_it_is_switched_on(installed):
    installed.run_source(
        """
        import importlib.metadata, sys
        importlib.metadata.entry_points(group="vllm.general_plugins")["torch_ipcrc"].load()()
        assert not {"torch", "torch_ipcrc"} & set(sys.modules)
        """
    )
