"""Private names of PyTorch and of the standard library stay in torch_ipcrc/_compat/."""

import ast
import re

import pytest
import torch
from peers import ROOT

from torch_ipcrc import _native
from torch_ipcrc._compat import _all, _inductor

PACKAGE = ROOT / "torch_ipcrc"
OUTSIDE = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_compat"]
# They begin with an underscore, and are documented parts of named tuples.
PUBLIC = {"_fields", "_make"}
# They are torch_memory_saver's. Its integration checks them before it changes anything.
SAVERS = {"_TorchMemorySaverImpl", "_ensure_initialized", "_with_region_config", "_impl"}
SAVERS |= {"_binary_wrapper", "_hook_mode", "_hook_util"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def foreign_private_names(tree, own):
    """Those reached from another package's module, and attributes that we define nowhere."""
    foreign, found = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            module = getattr(node, "module", "")
            for alias in node.names:
                foreign.add((alias.asname or alias.name).partition(".")[0])
                found.update(f"{module}.{alias.name}".split("."))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if node.attr not in own or ast.unparse(node).partition(".")[0] in foreign:
                found.add(node.attr)
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|has|set)attr", ast.unparse(node.func)
        ):
            found.update({getattr(node.args[1], "value", "")} - own)
    return set(filter(is_private, found)) - PUBLIC - {"_torch_ipcrc_entry"}


def test_no_private_name_is_used_outside_compat():
    trees = {path: ast.parse(path.read_text()) for path in OUTSIDE}
    own = {name for tree in trees.values() for name in defined_in(tree)}
    found = {path.name: foreign_private_names(tree, own) for path, tree in trees.items()}
    for name in "_saver_import.py", "memory_saver.py":
        found[name] -= SAVERS
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._C",
        "from torch._inductor import ir",
        "from torch import _utils",
        "import torch; torch._ours",
        "storage._cdata",
        "hasattr(backend, '_comm_ptr')",
    ],
)
def test_that_search_finds_each_way_to_use_one(source):
    assert foreign_private_names(ast.parse(source), {"_ours"})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_this_torch_passes_every_check():
    rows = [(one.what, one.loss, one.failure) for one in _all.checks()] + _native.compat_checks()
    assert {what: failure for what, _, failure in rows if failure} == {}


def test_the_page_on_versions_lists_every_check():
    page = (ROOT / "docs/versions.md").read_text().replace("`", "").lower()
    subjects = [one.what for one in _all.checks()] + [row[0] for row in _native.compat_checks()]
    assert subjects and [what for what in subjects if f"| {what.lower()} |" not in page] == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductor_does_not_compile_our_ops_without_the_hook_that_protects_them(monkeypatch):
    from torch._inductor.fx_passes import reinplace

    monkeypatch.setattr(reinplace, "get_node_storage", lambda node, mode: None)
    # Forgets the result now, and puts it back afterwards.
    monkeypatch.setitem(vars(_inductor.reinplace_pass), "failure", None)
    del _inductor.reinplace_pass.failure
    with pytest.raises(RuntimeError, match=r"runs only outside torch\.compile"):
        torch.compile(lambda x: torch.ops.ipcrc.share(x * 2), fullgraph=True)(torch.ones(1))
    torch.compiler.reset()


def test_every_check_passes_without_starting_cuda(spawn):
    peer = spawn()
    checks = peer.get("ipcrc._native.compat_checks()")
    assert len(checks) == (11 if torch.version.cuda else 2)
    assert [check for check in checks if check[2] is not None] == []
    assert peer.get("ipcrc._native.install_obstacle(), torch.cuda.is_initialized()") == (
        None,
        False,
    )
    assert not torch.cuda.is_available() or peer.get("contexts()") == []
