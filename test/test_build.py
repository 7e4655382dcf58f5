"""The compile at first import. These build a one-line module, by the same code as the real one."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peers import eventually, python_command, python_environment, run_python

import _torch_ipcrc_entry
from torch_ipcrc import _build
from torch_ipcrc._build import _attempts, _cache, _compile, _toolchain

TINY_MODULE = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny", "%s", -1, 0, 0, 0, 0, 0};
PyMODINIT_FUNC PyInit_torch_ipcrc_native() { return PyModule_Create(&module); }
"""


class Project:
    def __init__(self, folder):
        self.sources, self.cache = folder / "my sources", folder / "my cache"
        (self.sources / "torch/python").mkdir(parents=True)
        self.write("first")
        # A compiler that logs its links, and that hangs while a file exists.
        self.links, self.hang, self.compiler = folder / "links", folder / "hang", folder / "c++"
        self.compiler.write_text(
            f"""#!/bin/sh
            case "$*" in *-shared*) echo >> {self.links};; esac
            case "$*" in *bindings.cpp*) [ -e {self.hang} ] && touch {self.hang}.ing && sleep 100;; esac
            exec {shutil.which(_toolchain.compiler_command())} "$@"
            """
        )
        self.compiler.chmod(0o755)

    def write(self, doc):
        (self.sources / "torch/python/bindings.cpp").write_text(TINY_MODULE % doc)

    def source(self, **environment):
        changes = {
            "TORCH_EXTENSIONS_DIR": str(self.cache),
            "CXX": str(self.compiler),
            **environment,
        }
        return f"""
            import os, pathlib
            from torch_ipcrc import _build
            os.environ.update({changes!r})
            print(_build.load(pathlib.Path({str(self.sources)!r})).__doc__)
            """

    def start(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = python_command(self.source())
        return subprocess.Popen(command, env=python_environment(), start_new_session=True, **pipes)

    def load(self, check=True, **environment):
        return run_python(self.source(**environment), check=check)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_eight_processes_at_once_compile_once_and_say_so(project):
    outputs = [process.communicate(timeout=600) for process in [project.start() for _ in range(8)]]
    assert [out for out, _ in outputs] == ["first\n"] * 8
    assert project.links.read_text() == "\n"
    [said] = [err for _, err in outputs if "torch_ipcrc: compiling" in err]
    assert "[1/1] files" in said


def test_a_killed_build_does_not_hang_the_next_or_leave_files(project):
    project.hang.touch()
    with project.start() as killed:
        eventually(project.hang.with_suffix(".ing").exists, 300)
        killed.kill()
        project.hang.unlink()
        try:
            # The killed build's compiler is still running.
            assert project.load().stdout == "first\n"
        finally:
            os.killpg(killed.pid, signal.SIGTERM)
    assert sorted(path.suffix for path in project.cache.glob("*/*/*")) == ["", ".so"]


def test_only_a_change_compiles_again_and_a_built_library_needs_no_tools(project):
    project.load()
    assert project.load(CXX="no-such-compiler", PATH="").stdout == "first\n"
    project.write("second")
    assert project.load().stdout == "second\n"
    assert project.links.read_text() == "\n\n"


def test_a_library_that_is_cut_short_is_never_loaded_and_is_compiled_again(project, monkeypatch):
    project.load()
    [library] = project.cache.glob("*/*/*.so")
    whole = library.read_bytes()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(project.cache))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert _build.find(project.sources) == library
    half = whole[: len(whole) // 2]
    for damaged in b"", b"damaged" * 99, whole[:-1], half.ljust(len(whole), b"\0"), half:
        library.write_bytes(damaged)
        assert _build.find(project.sources) is None
    with pytest.raises(ImportError, match="is cut short or damaged"):
        _build.load(project.sources)
    monkeypatch.undo()
    done = project.load()
    assert done.stdout == "first\n" and f"{library} is cut short" in done.stderr


def test_a_cache_that_is_read_only_serves_another_compiler_too(project, monkeypatch):
    project.load()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(project.cache))
    assert _build.find(project.sources) is None
    # Modes would not bind root.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert [_build.find(project.sources)] == list(project.cache.glob("*/*/*.so"))


def test_a_compile_that_fails_shows_why_and_a_second_in_that_process_gives_a_good_library(project):
    project.write('" broken "')
    done = run_python(
        f"""
        import os, pathlib, pytest
        from torch_ipcrc import _build
        os.environ.update(TORCH_EXTENSIONS_DIR={str(project.cache)!r})
        sources = pathlib.Path({str(project.sources)!r})
        with pytest.raises(ImportError, match="bindings.cpp.* error: .* or set CXX to a C"):
            _build.load(sources)
        assert not list(_build.cache_folder().rglob("*.so"))
        assert "broken" in _build.failure_record(sources).read_text()
        (sources / "torch/python/bindings.cpp").write_text({TINY_MODULE % "mended"!r})
        print(_build.load(sources).__doc__)
        """
    )
    assert done.stdout == "mended\n"


class FailingCompile:
    def __init__(self, sources):
        self.sources, self.output, self.count = sources, "error: no such member", 0

    def __call__(self, *_):
        self.count += 1
        raise _compile.CompileError(self.output)

    def is_tried(self):
        before = self.count
        with pytest.raises(ImportError, match=self.output):
            _build.load(self.sources)
        return self.count > before


@pytest.fixture
def failing(project, monkeypatch):
    """As under TORCH_IPCRC_ENABLE=1."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(project.cache))
    monkeypatch.setattr(_torch_ipcrc_entry, "switched_on", True)
    monkeypatch.setattr(_compile, "run", FailingCompile(project.sources))
    return _compile.run


CURES = {
    "an explicit import": lambda patch, _: patch.setattr(_torch_ipcrc_entry, "switched_on", False),
    "another compiler": lambda patch, project: patch.setenv("CXX", str(project.compiler)),
    "other headers": lambda patch, _: patch.setenv("CPATH", "include"),
    "other sources": lambda _, project: project.write("second"),
    "time": lambda patch, _: patch.setattr(_attempts, "REMEMBERED_FOR", 0),
    "a damaged record": lambda _, project: _build.failure_record(project.sources).write_text("?"),
}


@pytest.mark.parametrize("cure", CURES)
def test_a_failed_compile_is_repeated_only_after_a_change(failing, project, monkeypatch, cure):
    assert failing.is_tried() and not failing.is_tried()
    CURES[cure](monkeypatch, project)
    assert failing.is_tried()


def test_a_compile_that_ran_out_of_space_is_repeated(failing):
    failing.output = "error: No space left on device"
    assert failing.is_tried() and failing.is_tried()


def test_an_import_that_waits_for_a_compile_shares_its_failure(failing, monkeypatch):
    monkeypatch.setattr(_torch_ipcrc_entry, "switched_on", False)
    waiting = threading.Event()
    monkeypatch.setattr(_attempts, "say", lambda _: waiting.set())
    monkeypatch.setattr(_compile, "run", lambda *_: waiting.wait(60) and failing())
    with ThreadPoolExecutor(2) as threads:
        for attempt in [threads.submit(failing.is_tried) for _ in range(2)]:
            attempt.result()
    assert failing.count == 1


def test_the_key_covers_sources_at_any_depth_and_the_modules_that_choose_flags(
    project, monkeypatch
):
    recipe = shutil.copytree(Path(_cache.__file__).parent, project.cache / "recipe")
    monkeypatch.setattr(_cache, "__file__", str(recipe / "_cache.py"))
    deep = project.sources / "a/b/c/d.h"
    deep.parent.mkdir(parents=True)
    libraries = {_cache.library_for(project.sources)}
    for path in deep, recipe / "_compile.py", recipe / "_toolchain.py":
        path.write_text("changed")
        libraries.add(_cache.library_for(project.sources))
    assert len(libraries) == 4


def test_the_table_is_compiled_apart_and_only_when_one_is_opened(project, spawn):
    main = _cache.library_for(project.sources)
    (project.sources / "kv").mkdir()
    (project.sources / "kv/module.cpp").write_text("#error not for the main library")
    assert _cache.library_for(project.sources) == main
    assert _cache.source_names(project.sources, _build.TABLE) == ["kv/module.cpp"]
    peer = spawn()
    peer.run(f"os.environ.update(TORCH_EXTENSIONS_DIR={str(project.cache)!r}, CXX='no-such-one')")
    with pytest.raises(ImportError, match=r"compiles KVTensor at its first use.*apt install"):
        peer.run("ipcrc.KVTensor(path, (1, 1))", path=project.sources / "table")
    assert not (project.sources / "table").exists()


@pytest.mark.parametrize(
    ("fault", "cure"),
    [
        (lambda patch: patch.setenv("CXX", "no-such-compiler"), "apt install g++"),
        (
            lambda patch: patch.setenv("TORCH_EXTENSIONS_DIR", "/dev/null/x"),
            "Set TORCH_EXTENSIONS_DIR",
        ),
        (
            lambda patch: patch.setattr(torch, "__version__", "2.10.0"),
            "needs torch 2.11 or later",
        ),
        (lambda patch: patch.setattr(torch.version, "hip", "7.0"), "CUDA or CPU build"),
        (lambda patch: patch.setattr(sys, "platform", "darwin"), "Run it on Linux"),
        (lambda patch: patch.setattr(torch.version, "cuda", "99.0"), "'nvidia-cuda-crt==99.*'"),
    ],
)
def test_what_is_missing_is_named_with_its_cure(project, monkeypatch, fault, cure):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(project.cache))
    fault(monkeypatch)
    with pytest.raises(ImportError) as raised:
        _build.load(project.sources)
    assert cure in str(raised.value)
