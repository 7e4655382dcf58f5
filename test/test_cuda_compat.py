"""The checks of csrc/torch/compat/: each passes here, and switches off only its own feature."""

import re
from pathlib import Path

import pytest
import torch
from peers import ROOT, run_python

from torch_ipcrc import _native

INCLUDE = Path(torch.__file__).parent / "include"
BLAS_HEADER = "ATen/cuda/CUDAContextLight.h"
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

PREAMBLE = """
from peers import *
from torch_ipcrc import _native

os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"

def fail(word):
    [subject] = [subject for subject, _, _ in _native.compat_checks() if word in subject]
    _native.fail_compat_check(subject, "a test says so")

def features():
    '''Those that are ours. Whoever has them, each must work.'''
    a = torch.ones(64, 64).pin_memory().cuda(non_blocking=True)
    assert holds(ipcrc.receive(ipcrc.share(filled(7, "cuda"))), 7) and holds(a, 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        a @ a
    found = {
        "allocator": ipcrc.is_installed(),
        "pinned": ipcrc.pinned.stats()["reserved_bytes"],
        "workspaces": ipcrc.cublas.workspaces(),
    }
    before = torch.cuda.memory_allocated()
    ipcrc.cublas.clear()
    assert torch.cuda.memory_allocated() < before
    return {name for name, ours in found.items() if ours}
"""


def test_failing_a_check_that_does_not_exist_is_an_error():
    with pytest.raises(ValueError, match="no check has this subject"):
        _native.fail_compat_check("the weather", "rain")


def test_tensors_arrive_the_same_through_the_dispatcher(run, device):
    run(
        """
        fail("tensor is built")
        base = filled(7, device, 256).view(torch.cfloat)
        sent = [base[3:].as_strided((2, 3), (1, 4)).conj(), torch.nn.Parameter(base), base[:0]]
        facts = lambda t: (type(t), t.device, t.dtype, t.shape, t.stride(), t.is_conj(), t.requires_grad)
        got = ipcrc.receive(ipcrc.share(sent))
        assert list(map(facts, got)) == list(map(facts, sent))
        assert got[0].storage_offset() == 3 and holds(got[1].detach().view(torch.int32), 7)
        """,
        device=device,
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("word", "lost"),
    [
        ("layout of the tables", {"workspaces"}),
        ("look-up", {"workspaces"}),
        ("ids of CUDA streams", set()),
        ("functions of CUDAAllocator", set()),
    ],
)
def test_a_failed_check_costs_only_its_own_feature(run, word, lost):
    run(
        """
        fail(word)
        assert features() == {"allocator", "pinned", "workspaces"} - lost
        assert _native.install_obstacle() is None
        """,
        word=word,
        lost=lost,
    )


@pytest.mark.cuda
def test_with_a_new_virtual_function_pinned_memory_is_left_to_pytorch():
    run_python(
        PREAMBLE
        + """
fail("HostAllocator")
ipcrc.install()
assert features() == {"allocator", "workspaces"} and not ipcrc.pinned.is_installed()
""",
        TORCH_IPCRC_AUTO_INSTALL=0,
    )


@pytest.mark.cuda
def test_with_another_allocator_interface_there_is_no_allocator_and_sharing_goes_on():
    run_python(
        PREAMBLE
        + """
import pytest
fail("put in charge")
assert "a test says so" in _native.install_obstacle()
with pytest.raises(RuntimeError, match="a test says so"):
    _native.allocator()
assert features() == set()
""",
        TORCH_IPCRC_AUTO_INSTALL=0,
    )


@pytest.mark.cuda
def test_tables_of_an_unknown_layout_are_not_touched(tmp_path):
    header = tmp_path / "include" / BLAS_HEADER
    header.parent.mkdir(parents=True)
    text = (INCLUDE / BLAS_HEADER).read_text()
    header.write_text(
        text.replace("std::shared_mutex mutex;", "int more; std::shared_mutex mutex;")
    )
    run_python(
        f"import torch; torch.__file__ = '{tmp_path}/__init__.py'"
        + PREAMBLE
        + """
[failure] = [failure for _, _, failure in _native.compat_checks() if failure]
assert "a layout that torch_ipcrc doesn't know" in failure
assert features() == {"allocator", "pinned"}
"""
    )


def virtual_functions(header, name):
    text = re.sub(r"//.*", "", (INCLUDE / header).read_text())
    [body] = re.findall(rf"^(?:class|struct) \w* ?{name}\b[^;{{]*{{(.*?)^}};", text, re.M | re.S)
    return set(re.findall(r"\bvirtual [^(~]*?(\w+)\(", body))


ALLOCATOR = ("c10/core/Allocator.h", "Allocator")
DEVICE_ALLOCATOR = [
    ALLOCATOR,
    ("c10/core/CachingDeviceAllocator.h", "DeviceAllocator"),
    ("c10/cuda/CUDACachingAllocator.h", "CUDAAllocator"),
]


@needs_cuda_build
@pytest.mark.parametrize(
    ("source", "interfaces", "inherited"),
    [
        ("stock_relay.cpp", DEVICE_ALLOCATOR, set()),
        (
            "allocator.cpp",
            DEVICE_ALLOCATOR,
            {"copy_data", "getMemoryInfo", "initialized", "is_simple_data_ptr"},
        ),
        (
            "pinned.cpp",
            [ALLOCATOR, ("ATen/core/CachingHostAllocator.h", "HostAllocator")],
            {"allocation_stream_info", "is_simple_data_ptr"},
        ),
    ],
)
def test_every_virtual_function_is_overridden_or_inherited_on_purpose(
    source, interfaces, inherited
):
    text = re.sub(r"//.*", "", (ROOT / "csrc/torch/allocator" / source).read_text())
    overridden = set(re.findall(r"(\w+)\([^{};]*\boverride\b", text))
    declared = set().union(*(virtual_functions(*interface) for interface in interfaces))
    assert len(declared) > 10 and declared - overridden <= inherited
