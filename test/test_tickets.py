"""share(), receive() and what a Ticket can do."""

import collections
import pickle
import threading

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from peers import MIB, eventually, filled, holds, run_python
from torch import nn

import torch_ipcrc as ipcrc

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

plain = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
structures = st.recursive(
    plain,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(plain | st.tuples(plain), inner)
    ),
    max_leaves=12,
)


@seeded
@given(structures)
def test_plain_values_arrive_as_they_were(structure):
    assert repr(ipcrc.receive(ipcrc.share(structure))) == repr(structure)


@pytest.mark.no_standin("kernels")
def test_a_state_dict_loads_in_another_process_with_its_weights_tied(device, spawn):
    source = "nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9)).eval()"
    model, tokens = eval(source, {"nn": nn}).to(device), torch.arange(9, device=device)
    model[2].weight = model[0].weight
    peer = spawn()
    peer.run(
        f"from torch import nn; m = {source}; m.load_state_dict(s := ipcrc.receive(k), assign=True)",
        k=ipcrc.share(model.state_dict()),
    )
    assert peer.get("s._metadata['1']['version']") == 2
    assert peer.get("m[0].weight.data_ptr() == m[2].weight.data_ptr()")
    with torch.no_grad():
        model[0].weight.mul_(2)
    assert peer.get("m(x).tolist()", x=tokens) == model(tokens).tolist()


def test_a_tensor_that_appears_twice_arrives_as_one(device):
    tensor = filled(1, device)
    got = ipcrc.receive(ipcrc.share({"a": tensor, "b": [tensor, tensor[1:]]}))
    assert got["a"] is got["b"][0]
    assert got["b"][1].untyped_storage() is got["a"].untyped_storage()


def test_a_named_tuple_keeps_its_fields():
    batch = collections.namedtuple("Batch", "x label")(torch.ones(2), 3)
    got = ipcrc.receive(ipcrc.share(batch))
    assert (type(got).__name__, got.x.tolist(), got.label) == ("Batch", [1, 1], 3)


def test_a_cpu_tensor_moves_into_shareable_memory_with_its_views(spawn):
    tensor = torch.arange(10)
    view = tensor[5:]
    assert not tensor.is_shared()
    spawn().run("ipcrc.receive(k).add_(100)", k=ipcrc.share(tensor))
    assert view.tolist() == [105, 106, 107, 108, 109] and tensor.is_shared()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1000)


@pytest.mark.parametrize(
    "carry", [lambda t: pickle.loads(pickle.dumps(t)), bytes, lambda t: bytearray(bytes(t))]
)
def test_a_ticket_travels_pickled_or_as_bytes(carry):
    assert holds(ipcrc.receive(carry(ipcrc.share(filled(7, "cpu")))), 7)


def test_the_block_waits_for_every_reader(device):
    ticket = ipcrc.share(filled(7, device), readers=3)
    for left in 3, 2, 1:
        assert [block.unopened for block in ipcrc.holders()] == [left]
        assert holds(ipcrc.receive(ticket), 7)
    eventually(lambda: ipcrc.holders() == [])


def test_revoking_frees_the_block_but_not_under_a_holder(device, spawn):
    peer, ticket = spawn(), ipcrc.share(filled(7, device), readers=5)
    peer.run("t = ipcrc.receive(k)", k=ticket)
    ticket.revoke()
    assert [(block.pids, block.unopened) for block in ipcrc.holders()] == [([peer.pid], 0)]
    peer.run("del t")
    assert ticket.wait_released(20)
    with pytest.raises(ipcrc.StaleMessageError):
        ipcrc.receive(ticket)


def test_a_receiver_can_revoke_a_ticket_that_it_does_not_want(spawn):
    spawn().run("k.revoke()", k=ipcrc.share(filled(7, "cpu")))
    assert ipcrc.holders() == []


def test_wait_released_needs_the_reads_and_the_holders(device, spawn):
    peer, tensor = spawn(), filled(7, device)
    ticket = ipcrc.share(tensor)
    assert not ticket.wait_released(0)
    peer.run("t = ipcrc.receive(k)", k=ticket)
    assert not ticket.wait_released(0.05)
    dropper = threading.Timer(0.05, peer.run, ["del t"])
    dropper.start()
    assert ticket.wait_released()
    dropper.join()


def test_a_forwarder_does_not_wait_for_itself(spawn):
    middle, last = spawn(), spawn()
    last.run("t = ipcrc.receive(k)", k=middle.get("(k := ipcrc.share(t))", t=filled(7, "cpu")))
    assert not middle.get("k.wait_released(0)")
    last.run("del t")
    assert middle.get("k.wait_released(20)")


def test_reads_are_given_up_after_the_ttl(spawn):
    ipcrc.share(filled(7, "cpu"), ttl=0.05)
    spawn().run("ipcrc.share(t, ttl=0.05); del t", t=filled(7, "cpu"))
    lasting = ipcrc.share(filled(8, "cpu"), ttl=1000)
    eventually(lambda: len(ipcrc.holders()) == 1)
    assert holds(ipcrc.receive(lasting), 8)


def test_the_setting_gives_stock_messages_a_ttl():
    run_python(
        """
        from peers import *
        from multiprocessing.reduction import ForkingPickler
        ForkingPickler.dumps(filled(7, "cpu"))
        assert ipcrc.drain(20) and ipcrc.holders() == []
        """,
        TORCH_IPCRC_MESSAGE_TTL=0.05,
    )


def test_revoke_unopened_spares_younger_messages():
    ipcrc.share(filled(7, "cpu"))
    assert ipcrc.revoke_unopened(older_than=1000) == 0 and not ipcrc.drain(0.01)
    assert ipcrc.revoke_unopened() == 1 and ipcrc.drain(0)
    assert ipcrc.holders() == []


def test_any_damage_to_a_ticket_is_refused_and_spends_nothing():
    data = bytes(ipcrc.share({"w": filled(7, "cpu", MIB)}))
    damaged = [data[:length] for length in range(len(data))] + [data + b"\0", pickle.dumps(print)]
    damaged += [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    for bad in damaged:
        with pytest.raises(ipcrc.BadMessageError):
            ipcrc.receive(bad)
    assert holds(ipcrc.receive(data)["w"], 7)


def test_bad_arguments_are_explained_and_change_nothing():
    tensor, loop = torch.ones(3), []
    loop.append(loop)
    calls = [
        lambda: ipcrc.share([tensor, {"model": nn.ReLU()}]),
        lambda: ipcrc.share([tensor, torch.ones(1, requires_grad=True) * 2]),
        lambda: ipcrc.share([tensor, tensor.as_subclass(type("Mine", (torch.Tensor,), {}))]),
        lambda: ipcrc.share([tensor, loop]),
        lambda: ipcrc.share(tensor, readers=0),
        lambda: ipcrc.share(tensor, readers=1.5),
        lambda: ipcrc.share(tensor, ttl=-1),
        lambda: ipcrc.receive("text"),
        lambda: ipcrc.receive(b"text"),
        lambda: ipcrc.receive(ipcrc.share(0), timeout=float("nan")),
        lambda: ipcrc.ref_count([tensor]),
        lambda: ipcrc.empty(2, -1),
        lambda: ipcrc.empty(2, device="meta"),
    ]
    lines = []
    for call in calls:
        with pytest.raises((TypeError, ValueError, RuntimeError)) as raised:
            call()
        lines.append(f"{raised.typename}: {raised.value}")
    assert_expected_inline(
        "\n".join(lines),
        """\
TypeError: obj[1]['model'] is of type ReLU, which share() can't send. It takes tensors, plain values, dicts, lists, tuples and what torch_ipcrc.register() takes; for a module, pass its state_dict().
RuntimeError: obj[1] is part of an autograd graph, which can't cross processes. Send its detach().
TypeError: obj[1] is of type Mine, which is not registered. Call torch_ipcrc.register(Mine) here and in each receiver.
ValueError: share() takes 100 levels of nesting, and this has more, or contains itself. Flatten it.
ValueError: readers must be from 1 to 2**32 - 1, and is 0.
TypeError: readers must be an int, and is 1.5.
ValueError: ttl must be 0 or more seconds, and is -1.
TypeError: expected a Ticket from share(), or its bytes, and got str.
BadMessageError: this message was not made by torch_ipcrc. Pass it on unchanged, and run the same version of torch_ipcrc on both sides.
ValueError: timeout must be 0 or more seconds, and is nan.
TypeError: ref_count() takes a tensor, and got list.
ValueError: a size can't be negative, and this is (2, -1).
ValueError: torch_ipcrc has no memory on meta. Use "cuda" or "cpu".""",
    )
    assert not tensor.is_shared() and ipcrc.holders() == []


def test_copy_on_write_cannot_part_a_host_tensor_from_its_holders():
    with pytest.raises(RuntimeError):
        torch._lazy_clone(filled(7, "cpu"))


def test_nesting_goes_to_the_stated_limit_and_no_further():
    deepest = torch.ones(1)
    for _ in range(100):
        deepest = [deepest]
    assert repr(ipcrc.receive(ipcrc.share(deepest))) == repr(deepest)
    with pytest.raises(ValueError, match="100 levels"):
        ipcrc.share([deepest])


def test_oversized_input_is_refused_unread():
    with pytest.raises(ipcrc.BadMessageError, match="larger than any ticket"):
        ipcrc.receive(bytes(2**30 + 1))


def test_huge_numbers_and_lone_surrogates_arrive_as_they_were():
    values = [-(2**63), 2**63, -(10**5000), "\ud800", float("inf"), -0.0]
    assert ipcrc.receive(ipcrc.share(values)) == values


def test_a_tensor_whose_storage_was_freed_is_refused():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="no storage for its elements"):
        ipcrc.share(tensor)
