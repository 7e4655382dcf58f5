"""Each layer of csrc/ uses only those above it."""

import re

from peers import ROOT

LAYERS = ["driver", "heap", "share", "pinned", "window", "torch"]
SOURCES = sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())


def test_a_layer_includes_only_itself_and_those_above():
    assert {path.parent.name for path in SOURCES} == set(LAYERS)
    for path in SOURCES:
        allowed = LAYERS[: LAYERS.index(path.parent.name) + 1]
        for included in re.findall(r'#include "(\w+)', path.read_text()):
            assert included in allowed, path


def test_only_the_torch_layer_has_torch_or_python_headers():
    foreign = re.compile(r"#include <(ATen|c10|torch|pybind11|Python)\b")
    assert {path.parent.name for path in SOURCES if foreign.search(path.read_text())} == {"torch"}
