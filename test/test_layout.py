"""The layers of csrc/ point one way, and no includes run in a circle."""

import graphlib
import re
from collections import defaultdict
from pathlib import PurePosixPath

import pytest
from peers import ROOT

# Each may use itself and the lines before it.
LAYERS = [
    {"os"},
    {"driver", "kv"},
    {"memory"},
    {"heap"},
    {"ipc"},
    {"pinned", "cublas", "window", "sleep"},
    {"runtime"},
    {"torch"},
]
SOURCES = {
    PurePosixPath(path.relative_to(ROOT / "csrc")): path.read_text()
    for path in (ROOT / "csrc").rglob("*")
    if path.is_file()
}
INCLUDES = [
    (path, PurePosixPath(included))
    for path, text in SOURCES.items()
    for included in re.findall(r'#include "(.+)"', text)
]


def files_matching(pattern):
    return {str(path) for path, text in SOURCES.items() if re.search(pattern, text)}


def test_a_layer_includes_only_itself_and_those_before_it():
    level = {layer: number for number, layers in enumerate(LAYERS) for layer in layers}
    assert {path.parts[0] for path in SOURCES} == set(level)
    for path, included in INCLUDES:
        own, other = path.parts[0], included.parts[0]
        assert own == other or level[other] < level[own], f"{path} includes {included}"


@pytest.mark.parametrize("unit", ["module", "folder"])
def test_no_includes_run_in_a_circle(unit):
    """A module is a header and its source file."""
    uses = defaultdict(set)
    for pair in INCLUDES:
        own, other = (path.with_suffix("") if unit == "module" else path.parent for path in pair)
        if own != other:
            uses[str(own)].add(str(other))
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) > len(LAYERS)


def test_only_the_torch_layer_and_the_tables_module_have_torch_or_python_headers():
    with_torch = files_matching(r"#include <(ATen|c10|torch|pybind11)\b")
    assert {name.split("/")[0] for name in with_torch} == {"torch"}
    with_python = files_matching(r"#include <Python\b")
    assert {name for name in with_python if not name.startswith("torch/")} == {"kv/module.cpp"}


def test_no_other_layer_uses_the_table_which_is_a_library_of_its_own():
    assert {path.parts[0] for path, included in INCLUDES if included.parts[0] == "kv"} == {"kv"}


def test_one_file_registers_fork_handlers():
    assert files_matching(r"pthread_atfork\(") == {"os/fork.cpp"}


def test_every_lock_has_a_rank():
    assert files_matching(r"std::(recursive_)?mutex\b(?!\s+needs)") == {"os/mutex.h"}
