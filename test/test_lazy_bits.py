"""A lazy conjugation or negation arrives by every stock call."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from peers import run_python
from torch import nn
from torch.multiprocessing import reductions

import torch_ipcrc as ipcrc

pytestmark = pytest.mark.filterwarnings("ignore:backward hook")


class Mine(torch.Tensor):
    pass


def with_hook(tensor):
    tensor = tensor.detach().requires_grad_()
    tensor.register_hook(lambda gradient: gradient)
    return tensor


FORMS = {
    "plain": lambda tensor: tensor,
    "parameter": nn.Parameter,
    "with a hook": with_hook,
    "subclass": lambda tensor: tensor.as_subclass(Mine),
}
CALLS = {
    "pickler": lambda tensor: pickle.loads(ForkingPickler.dumps(tensor)),
    "reduce_tensor": lambda tensor: (pair := reductions.reduce_tensor(tensor))[0](*pair[1]),
}


def check_arrives(base, carry):
    for view in base.conj(), base.conj().imag, base.conj()._neg_view():
        for name, form in FORMS.items():
            got = carry(form(view))
            assert (got.is_conj(), got.is_neg()) == (view.is_conj(), view.is_neg()), name
            assert got.data_ptr() == view.data_ptr(), name
            assert isinstance(got, nn.Parameter) == (name == "parameter")
            assert got.requires_grad == (name in ("parameter", "with a hook"))


@pytest.mark.parametrize("call", CALLS)
def test_they_arrive_on_our_memory(device, call):
    check_arrives(ipcrc.empty(4, dtype=torch.complex64, device=device), CALLS[call])


@pytest.mark.parametrize("call", CALLS)
def test_they_arrive_on_an_ordinary_cpu_tensor(call):
    check_arrives(torch.tensor([1 + 2j]), CALLS[call])
    assert CALLS[call](torch.tensor([1 + 2j]).conj()).item() == 1 - 2j


def test_they_are_in_the_tuple_even_if_it_comes_back_with_lists(device):
    tensor = ipcrc.empty(4, dtype=torch.cfloat, device=device).conj()
    arguments = reductions.reduce_tensor(tensor)[1]
    assert len(arguments) == 15 and arguments[0] is torch.Tensor
    assert reductions.rebuild_cuda_tensor(*arguments).is_conj()
    listed = (list(item) if isinstance(item, tuple) else item for item in arguments)
    assert reductions.rebuild_cuda_tensor(*listed).is_conj()


def test_they_arrive_through_functions_that_were_wrapped_before_us(device):
    run_python(
        f"""
        from torch.multiprocessing import reductions
        reduce, rebuild = reductions.reduce_tensor, reductions.rebuild_cuda_tensor
        reductions.reduce_tensor = lambda tensor: reduce(tensor)
        reductions.rebuild_cuda_tensor = lambda *arguments: rebuild(*arguments)
        from peers import *
        tensor = ipcrc.empty(4, dtype=torch.cfloat, device={device!r}).conj()
        assert reductions.rebuild_cuda_tensor(*reductions.reduce_tensor(tensor)[1]).is_conj()
        """
    )


@pytest.mark.cuda
def test_they_arrive_in_the_message_that_makes_a_process_import_us():
    tensor = torch.empty(4, dtype=torch.cfloat, device="cuda")
    messages = [bytes(ForkingPickler.dumps(view)) for view in (tensor.conj(), tensor)]
    run_python(
        f"""
        import pickle, torch, _torch_ipcrc_entry
        _torch_ipcrc_entry.load()
        stock = torch._utils._rebuild_tensor
        assert [pickle.loads(message).is_conj() for message in {messages}] == [True, False]
        assert torch._utils._rebuild_tensor is stock
        """
    )


@pytest.mark.cuda
def test_they_arrive_on_the_stock_allocators_memory():
    run_python(
        """
        import torch
        tensor = torch.tensor([1 + 2j], device="cuda").conj()
        from peers import *
        peer = Peer()
        assert peer.get("t.is_conj() and t.conj().cpu().item()", t=tensor) == 1 + 2j
        peer.exit()
        """
    )
