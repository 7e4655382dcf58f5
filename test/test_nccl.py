"""What keeps ranks from disagreeing inside NCCL, on a model of it."""

import contextlib
import signal
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from fake_nccl import EXTENT, Job

import torch_ipcrc as ipcrc
from torch_ipcrc import _graph_registration
from torch_ipcrc._window import _meeting, _nccl, _registry


@pytest.fixture(params=[(2, 28), (2, 30)], ids=["2.28", "2.30"])
def job(request, monkeypatch):
    monkeypatch.setattr(_registry, "DROPPING_PATIENCE", 0.01)
    job = Job(request.param)
    yield job
    assert job.faults == []


def close(job, registrations, tensors):
    """As the end of a Window that has the last reference to each tensor."""
    for rank, registration in zip(job.ranks, registrations, strict=True):
        rank.registry.close(registration, tensors.pop(0).untyped_storage())


@pytest.mark.parametrize("value", [None, "", "0", "00", "true"])
def test_captured_buffers_are_not_registered(value):
    environ = {} if value is None else {"NCCL_GRAPH_REGISTER": value}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _graph_registration.make_safe(environ, fixed_segments=False)
    assert environ == {"NCCL_GRAPH_REGISTER": "0"}


def test_graph_registration_that_is_asked_for_needs_fixed_segments():
    environ = {"NCCL_GRAPH_REGISTER": "1"}
    _graph_registration.make_safe(environ, fixed_segments=True)
    assert environ == {"NCCL_GRAPH_REGISTER": "1"}
    with pytest.warns(RuntimeWarning, match="TORCH_IPCRC_FIXED_SEGMENTS=1"):
        _graph_registration.make_safe(environ, fixed_segments=False)
    assert environ == {"NCCL_GRAPH_REGISTER": "0"}


def test_the_model_fails_when_a_rank_skips_the_all_gather(monkeypatch):
    monkeypatch.setattr(_registry, "_obstacle", lambda ranks: None)
    job = Job((2, 28))
    job.add(kept := job.tensors(0))
    with pytest.raises(AssertionError, match="skipped the all-gather"):
        job.add([job.ranks[0].tensor(0, 4096), job.ranks[1].tensor(1, 4096)])
    del kept


@pytest.mark.parametrize("extents", [(0, 2), (0, 1)], ids=["one rank", "different windows"])
def test_ranks_agree_when_two_windows_share_an_extent_unevenly(job, extents):
    job.add(first := job.tensors(0)), job.add(second := job.tensors(1))
    outcomes = job.add([r.tensor(e, 4096) for r, e in zip(job.ranks, extents, strict=True)])
    if job.version < (2, 30):
        assert outcomes[0] == outcomes[1] and "on some ranks only" in outcomes[0]
    else:
        assert all(one.symmetric for one in outcomes)
    del first, second


def test_two_windows_may_share_an_extent_on_every_rank(job):
    first, second = job.tensors(0), job.tensors(0, 4096)
    assert all(one.symmetric for one in job.add(first) + job.add(second))
    assert job.window_counts() == [2, 2]
    del first, second
    assert job.window_counts() == [0, 0]


def test_a_buffer_that_one_rank_has_deregistered_is_registered_again_without_nccl(job):
    first = job.add(tensors := job.tensors(0))
    job.ranks[0].registry.close(first[0], tensors[0].untyped_storage())
    assert job.window_counts() == [1, 1]
    assert job.add(tensors) == first and [rank.calls for rank in job.ranks] == [1, 1]


def test_a_rank_whose_stream_lags_keeps_its_buffer_and_nobody_waits_in_nccl(job):
    first = job.add(tensors := job.tensors(0))
    job.ranks[1].busy = True
    close(job, first, tensors)
    assert job.window_counts() == [0, 1]
    skewed, later = job.tensors(1), job.tensors(2)
    # The ranks would find different multicast offsets, for this window and so for the next.
    assert not any(one.symmetric for one in job.add(skewed))
    job.ranks[1].busy = False
    assert not any(one.symmetric for one in job.add(later))
    del skewed, later
    assert all(one.symmetric for one in job.add(job.tensors(0)))


def test_an_extent_that_is_still_registered_on_one_rank_is_not_registered_again(job):
    job.add(tensors := job.tensors(0))
    job.ranks[1].busy = True
    del tensors
    assert all("on some ranks only" in reason for reason in job.add(job.tensors(0)))
    job.ranks[1].busy = False
    assert all(one.symmetric for one in job.add(job.tensors(0)))


def test_nccl_forgets_a_buffer_before_its_storage_is_resized(job):
    tensors = job.tensors(0)
    job.add(tensors)
    for tensor in tensors:
        # The model's storages have a fixed size.
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
    assert job.window_counts() == [0, 0]


def test_windows_of_a_capture_end_with_their_graph_and_newest_first(job):
    graphs = [True, True]
    older = job.add(job.tensors(0), in_graphs=lambda: graphs[0])
    newer = job.add(job.tensors(0, size=8192), in_graphs=lambda: graphs[1])
    assert not any(one.symmetric for one in older + newer)
    for rank, one in zip(job.ranks * 2, older + newer, strict=True):
        rank.registry.close(one, None)
    for graph, left in enumerate([2, 0]):
        graphs[graph] = False
        for rank in job.ranks:
            rank.registry.sweep()
        assert job.window_counts() == [left, left]


def test_a_window_is_not_symmetric_if_it_covers_other_tensors_or_is_told_not_to_be(job):
    assert not any(one.symmetric for one in job.add(job.tensors(0, 512)))
    tensors = job.tensors(1)
    assert all(one.symmetric for one in job.add(tensors))
    assert not any(one.symmetric for one in job.add(tensors, symmetric=False))
    del tensors
    assert job.window_counts() == [0, 0]


@pytest.mark.parametrize(
    ("version", "size", "reason"), [((2, 27), 8, "2.28"), ((2, 29), 2 * EXTENT, "several extents")]
)
def test_what_this_nccl_cannot_take_is_refused_on_every_rank(version, size, reason):
    job = Job(version)
    assert all(reason in outcome for outcome in job.add(job.tensors(0, size=size)))


def test_a_failure_inside_nccl_on_one_rank_raises_instead_of_hanging(job, monkeypatch):
    monkeypatch.setattr(_meeting, "LAG", 0.05)
    job.ranks[0].error = "out of memory"
    with pytest.raises(ipcrc.IpcError, match="NCCL failed on rank 0"):
        job.add(job.tensors(0))
    assert all("Make a new group" in reason for reason in job.add(job.tensors(0)))


@pytest.mark.parametrize("blocking", [True, False])
def test_ctrl_c_interrupts_a_wait_inside_nccl(monkeypatch, blocking):
    released = threading.Event()

    def register(*_):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        return released.wait(30) and 0 if blocking else _nccl._IN_PROGRESS

    library = SimpleNamespace(ncclCommWindowRegister=register, ncclCommGetAsyncError=lambda *_: 0)
    monkeypatch.setattr(_nccl, "_nccl", lambda: library)
    monkeypatch.setattr(_nccl, "_beside_captures", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: torch.Stream("cpu"))
    communicator = _nccl.Communicator(released, torch.device("cuda", 0))
    with contextlib.ExitStack() as stack, pytest.raises(KeyboardInterrupt):
        stack.callback(released.set)
        communicator.register(4096, 4096, True, watch=lambda: None)
