"""torch.ops.ipcrc, in eager mode and compiled."""

import pytest
import torch
from expecttest import assert_expected_inline
from peers import filled, holds

import torch_ipcrc as ipcrc
from torch_ipcrc import _native

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore::DeprecationWarning")
ops = torch.ops.ipcrc


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A cached graph would not show what our fake kernels and lowerings do today."""
    with torch.compiler.config.patch(force_disable_caches=True):
        yield
    torch.compiler.reset()


def numbers(device):
    return torch.arange(16.0, device=device)


def test_the_schemas():
    names = "share", "receive", "ref_count", "collect", "clear_cublas_workspaces"
    names += "window_put", "window_signal", "window_wait_signal"
    schemas = (getattr(ops, name).default._schema for name in names)
    assert_expected_inline(
        "\n".join(map(str, schemas)),
        """\
ipcrc::share(Tensor tensor, int readers=1, float? ttl=None) -> Tensor
ipcrc::receive(Tensor ticket, SymInt[] size, ScalarType dtype, Device device, SymInt[]? stride=None, float timeout=30.) -> Tensor
ipcrc::ref_count(Tensor tensor) -> Tensor
ipcrc::collect() -> ()
ipcrc::clear_cublas_workspaces() -> ()
ipcrc::window_put(SymInt window, Tensor src, SymInt rank, SymInt offset=0) -> ()
ipcrc::window_signal(SymInt window, SymInt rank) -> ()
ipcrc::window_wait_signal(SymInt window, SymInt rank) -> ()""",
    )


@pytest.mark.no_standin("kernels")
def test_opcheck_share(device):
    # Each ticket has a credit of its own, so only their form can be compared.
    torch.library.opcheck(ops.share, (numbers(device).requires_grad_(), 2), atol=255, rtol=1)


@pytest.mark.no_standin("kernels")
def test_opcheck_receive(device):
    view = numbers(device).view(4, 4)[1:, 1:].t()
    arguments = ops.share(view), view.shape, view.dtype, view.device, view.stride()
    torch.library.opcheck(ops.receive, arguments)


@pytest.mark.no_standin("kernels")
def test_opcheck_ref_count(device):
    torch.library.opcheck(ops.ref_count, (numbers(device),))


@pytest.mark.parametrize("name", ["collect", "clear_cublas_workspaces"])
def test_opcheck_those_without_arguments(name):
    torch.library.opcheck(getattr(ops, name), ())


def test_the_ops_and_the_functions_open_each_others_tickets(device, spawn):
    tensor = filled(7, device)
    assert spawn().get("holds(ipcrc.receive(k), 7)", k=bytes(ops.share(tensor).tolist()))
    ticket = torch.frombuffer(bytearray(bytes(ipcrc.share(tensor[8:]))), dtype=torch.uint8)
    got = ops.receive(ticket, tensor[8:].shape, tensor.dtype, tensor.device)
    assert got.data_ptr() == tensor[8:].data_ptr() and got.storage_offset() == 0


def test_a_receive_with_the_wrong_shape_says_the_right_one_and_spends_nothing():
    ticket, cpu = ops.share(torch.ones(2, 3).t()), torch.device("cpu")
    with pytest.raises(ValueError, match=r"size=\[3, 2\], dtype=torch.float32, .* stride=\[1, 3\]"):
        ops.receive(ticket, [3, 2], torch.float32, cpu)
    assert holds(ops.receive(ticket, [3, 2], torch.float32, cpu, [1, 3]), 1)


def test_an_empty_view_that_starts_beyond_its_storage_can_be_received():
    view = torch.ones(4).as_strided([0], [1], 9)
    assert ops.receive(ops.share(view), [0], view.dtype, view.device).shape == (0,)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.no_standin("Triton")
def test_compile_does_not_drop_merge_or_reorder_them(device, backend):
    @torch.compile(backend=backend, fullgraph=True)
    def counts(x):
        before = ops.ref_count(x)
        ticket = ops.share(x)
        ops.share(x)
        shared_twice = ops.ref_count(x)
        ops.receive(ticket, x.shape, x.dtype, x.device)
        return before, shared_twice, ops.ref_count(x)

    assert [int(count) for count in counts(numbers(device))] == [1, 3, 2]


def test_compile_keeps_collect(monkeypatch):
    calls = []
    monkeypatch.setattr("torch_ipcrc._native.collect", lambda: calls.append(1))

    @torch.compile(fullgraph=True)
    def twice(x):
        ops.collect()
        ops.collect()
        return x + 1

    twice(torch.ones(1))
    assert len(calls) == 2


@pytest.mark.gpu
def test_compile_keeps_the_clear_of_workspaces(monkeypatch):
    # Newer versions of torch keep no workspace after a product, so an empty list alone would show nothing.
    calls, clear = [], _native.clear_workspaces
    monkeypatch.setattr(_native, "clear_workspaces", lambda: calls.append(1) or clear())

    @torch.compile(fullgraph=True)
    def clear_and_add(x):
        ops.clear_cublas_workspaces()
        return x + 1

    x = numbers("cuda").view(4, 4)
    assert torch.equal(clear_and_add(x @ x).cpu(), x.cpu() @ x.cpu() + 1)
    assert calls == [1] and ipcrc.cublas.workspaces() == []


@pytest.mark.no_standin("Triton")
def test_inductor_does_not_write_into_what_was_shared(device):
    @torch.compile(fullgraph=True)
    def share_and_go_on(x, index):
        first, second = x * 2, x * 3
        tickets = ops.share(first), ops.share(second)
        return tickets, first.cumsum(0).sin().cumsum(0), second.index_put((index,), x[:1])

    x = numbers(device)
    tickets, *_ = share_and_go_on(x, torch.tensor([5], device=device))
    got = [ipcrc.receive(bytes(ticket.tolist())).tolist() for ticket in tickets]
    assert got == [(x * 2).tolist(), (x * 3).tolist()]


@pytest.mark.parametrize("use", [lambda t, i: t + 1, lambda t, i: t.index_put((i,), i.float() + 9)])
@pytest.mark.no_standin("Triton")
def test_inductor_does_not_write_into_what_was_received(device, use):
    x, index = numbers(device), torch.tensor([5], device=device)

    @torch.compile(fullgraph=True)
    def receive_and_use(ticket, index):
        return use(ops.receive(ticket, [16], torch.float32, torch.device(device)), index)

    assert receive_and_use(ops.share(x), index).tolist() == use(numbers(device), index).tolist()
    assert x.tolist() == numbers(device).tolist()
