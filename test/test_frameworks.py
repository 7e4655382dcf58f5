"""What frameworks do with PyTorch's two functions and their tuple."""

import base64
import inspect
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from peers import filled, holds, run_python
from torch.multiprocessing import reductions

import torch_ipcrc as ipcrc


def arguments_of(tensor):
    return reductions.reduce_tensor(tensor)[1]


def test_the_tuple_travels_without_its_function(device, spawn):
    arguments = arguments_of(filled(7, device)[5:])
    assert arguments in {arguments} and isinstance(arguments[1], torch.Size)
    rebuild = "torch.multiprocessing.reductions.rebuild_cuda_tensor(*pickle.loads(base64.b64decode(text)))"
    peer = spawn()
    peer.run(
        f"import base64, pickle; t = {rebuild}", text=base64.b64encode(pickle.dumps(arguments))
    )
    assert peer.get("holds(t, 7) and t.storage_offset() == 5")


@pytest.mark.no_standin("kernels")
def test_our_reducers_give_what_pytorchs_own_code_would(device):
    stock = ipcrc._sharing._reducers._stock
    tensor = torch.nn.Parameter(filled(7, device).float()[3:].view(-1, 1).t())
    ipcrc.share(tensor).revoke()
    ours = arguments_of(tensor)
    if device == "cuda":
        theirs = stock["reduce_tensor"](tensor)[1]
        assert [i for i in range(15) if repr(ours[i]) != repr(theirs[i])] == [11]
        assert stock["rebuild_cuda_tensor"](*ours).data_ptr() == tensor.data_ptr()
    got = reductions.rebuild_cuda_tensor(*ours)
    assert type(got) is torch.nn.Parameter and got.requires_grad and got.is_leaf
    assert (got.data_ptr(), got.shape, got.stride()) == (
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
    )
    got.sum().backward()
    assert holds(got.grad, 1)


def test_the_arguments_keep_their_names(device):
    names = list(
        inspect.signature(ipcrc._sharing._reducers._stock["rebuild_cuda_tensor"]).parameters
    )
    by_name = dict(zip(names, arguments_of(filled(7, device)), strict=True))
    assert holds(reductions.rebuild_cuda_tensor(**by_name), 7)


@pytest.mark.gpu
@pytest.mark.parametrize("reset", [lambda: None, reductions.init_reductions])
def test_an_unpickler_that_allows_only_torchs_names_opens_it(reset):
    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.partition(".")[0] == "torch"
            return super().find_class(module, name)

    reset()
    assert holds(Strict(io.BytesIO(ForkingPickler.dumps(filled(7, "cuda")))).load(), 7)


@pytest.mark.parametrize(
    ("item", "value"),
    [
        (1, (2**20 + 1,)),
        (2, (2,)),
        (3, 1),
        (3, -1),
        (5, torch.int64),
        (6, -7),
        (10, True),
        (1, [2**21]),
        (1, None),
        (12, 1),
    ],
)
def test_a_tuple_that_does_not_fit_its_block_is_refused_and_spends_nothing(device, item, value):
    arguments = list(arguments_of(filled(7, device)))
    arguments[item] = value
    with pytest.raises(ipcrc.BadMessageError):
        reductions.rebuild_cuda_tensor(*arguments)
    assert ipcrc.holders()[0].unopened == 1


def test_a_tensor_with_hooks_still_gets_pytorchs_warning(device):
    tensor = ipcrc.empty(4, device=device).requires_grad_()
    tensor.register_hook(lambda gradient: gradient)
    with pytest.warns(UserWarning, match="backward hook"):
        ForkingPickler.loads(ForkingPickler.dumps(tensor))


def test_the_functions_may_be_imported_before_us_and_wrapped_after(device):
    run_python(
        f"""
        import pickle
        from multiprocessing.reduction import ForkingPickler
        from torch.multiprocessing import reductions
        from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor
        from peers import *
        tensor = filled(7, {device!r})
        function, arguments = pickle.loads(pickle.dumps((rebuild_cuda_tensor, reduce_tensor(tensor)[1])))
        assert holds(function(*arguments), 7)

        calls = []
        def wrapped_reduce(tensor):
            function, arguments = reduce_tensor(tensor)
            return function, (*arguments[:6], str(arguments[6]), *arguments[7:])
        def wrapped_rebuild(*arguments):
            calls.append(arguments[6])
            return rebuild_cuda_tensor(*arguments[:6], int(arguments[6]), *arguments[7:])
        reductions.reduce_tensor, reductions.rebuild_cuda_tensor = wrapped_reduce, wrapped_rebuild
        reductions.init_reductions()
        if tensor.is_cuda:
            assert holds(pickle.loads(ForkingPickler.dumps(tensor)), 7) and calls == ["0"]
        else:
            assert holds(wrapped_rebuild(*wrapped_reduce(tensor)[1]), 7)
        """
    )


def test_the_functions_may_be_wrapped_before_us(device):
    run_python(
        f"""
        from multiprocessing.reduction import ForkingPickler
        from torch.multiprocessing import reductions
        calls, original = [], reductions.reduce_tensor
        reductions.reduce_tensor = lambda tensor: calls.append(1) or original(tensor)
        reductions.init_reductions()
        from peers import *
        assert holds(ForkingPickler.loads(ForkingPickler.dumps(filled(7, {device!r}))), 7)
        assert calls == [1]
        """
    )


def test_functions_that_were_wrapped_and_frozen_before_us_keep_lazy_bits(device):
    run_python(
        f"""
        import gc
        from multiprocessing.reduction import ForkingPickler
        from torch.multiprocessing import reductions

        def wrap(original):
            return lambda *arguments: original(*arguments)

        reductions.reduce_tensor = wrap(reductions.reduce_tensor)
        reductions.init_reductions()
        gc.freeze()
        frozen = gc.get_freeze_count()
        from peers import *
        sent = filled(7, {device!r}).view(torch.cfloat).conj()
        assert ForkingPickler.loads(ForkingPickler.dumps(sent)).is_conj()
        assert frozen // 2 < gc.get_freeze_count() <= frozen
        """
    )
