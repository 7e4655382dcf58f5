import gc
import textwrap

import pytest
import torch
from peers import Peer, eventually

import torch_ipcrc as ipcrc


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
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
    """So each test starts with no holders, and shows that all that it shared has come back."""
    if ipcrc.holders():
        gc.collect()
    failures = request.session.testsfailed
    yield
    ipcrc.revoke_unopened()
    # A failed test's traceback keeps its tensors until the next test starts.
    if ipcrc.holders() and request.session.testsfailed == failures:
        gc.collect()
        eventually(lambda: not ipcrc.holders())
