import gc
import os
import signal
import sys
import textwrap

import pytest
import standin
import torch
from peers import Peer, eventually, on_host
from standin.build import library

import torch_ipcrc as ipcrc

# No test depends on how fast Inductor's CPU kernels are. This spares each process that compiles the
# probes for vector instructions, and the pool of compilers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# Tests press Ctrl-C, which a shell's background job and all its children would otherwise ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)

if standin.ACTIVE:
    # A failure's report prints tensors. PyTorch does that with kernels, and may hang on their junk.
    describe = torch.Tensor.__repr__
    torch.Tensor.__repr__ = lambda tensor, **options: (
        f"{on_host(tensor)!r} on {tensor.device}" if tensor.is_cuda else describe(tensor, **options)
    )


def pytest_addoption(parser):
    parser.addoption(
        "--standin",
        choices=["auto", "always", "never"],
        default="auto",
        help="when a CUDA build of torch runs on the stand-in CUDA. auto: if there is no GPU",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Only a new process can preload a library, so this starts pytest again. Its children inherit it."""
    # By default, a failure on a thread that a test has started is only a warning.
    config.addinivalue_line("filterwarnings", "error::pytest.PytestUnhandledThreadExceptionWarning")
    when = config.getoption("standin")
    if standin.ACTIVE or not torch.version.cuda or when == "never":
        return
    if when == "always" or not torch.cuda.is_available():
        before = os.environ.get("LD_PRELOAD", "")
        if str(library()) in before:
            raise pytest.UsageError(f"{library()} does not preload. Pass --standin=never.")
        preload = f"{before} {library()}".strip()
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "LD_PRELOAD": preload})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of the markers gpu, cuda and standin, the one that is nearest to a test counts."""
    has_cuda = torch.cuda.is_available()
    needs = {
        "gpu": (has_cuda and not standin.ACTIVE, "needs a CUDA GPU"),
        "cuda": (has_cuda, "needs a CUDA build of torch"),
        "standin": (standin.ACTIVE, "needs the stand-in CUDA"),
    }
    for item in items:
        need = next((mark.name for mark in item.iter_markers() if mark.name in needs), None)
        if need == "cuda":
            # So `-m gpu` selects all that uses a GPU where there is one.
            item.add_marker("gpu")
        if need and not needs[need][0]:
            item.add_marker(pytest.mark.skip(reason=needs[need][1]))
        lack = item.get_closest_marker("no_standin")
        host_case = hasattr(item, "callspec") and item.callspec.params.get("device") == "cpu"
        if lack and standin.ACTIVE and not host_case:
            item.add_marker(pytest.mark.skip(reason=f"the stand-in CUDA lacks {lack.args[0]}"))


def pytest_collection_finish():
    # Tests often collect garbage, and need not walk the objects of the imported modules each time.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Both back ends: the same test runs through the same heap, ledger and sockets on each."""
    return request.param


@pytest.fixture
def spawn():
    """Starts peers, and kills those that are left when the test ends."""
    peers = []

    def start(**options):
        peers.append(Peer(**options))
        return peers[-1]

    yield start
    for peer in peers:
        peer.kill()


@pytest.fixture
def run(request, spawn):
    """Runs source text in a new peer, after the PREAMBLE of the test's file."""
    preamble = request.module.PREAMBLE
    return lambda source, **names: spawn().run(preamble + textwrap.dedent(source), **names)


@pytest.fixture(autouse=True)
def nothing_stays_shared(request):
    """Checks that every block that a test shared comes back, so the next starts with none."""
    if ipcrc.holders():
        gc.collect()
    failures = request.session.testsfailed
    yield
    ipcrc.revoke_unopened()
    # A failed test's traceback keeps its tensors until the next test starts.
    if ipcrc.holders() and request.session.testsfailed == failures:
        gc.collect()
        eventually(lambda: not ipcrc.holders())
