"""What share() accepts, receive() rebuilds, at a cost that follows its distinct parts."""

import collections
import enum
import typing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peers import MIB, filled, holds
from test_tensor_kinds import KINDS, describe
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import torch_ipcrc as ipcrc
from torch_ipcrc._sharing import _structure

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(prototype|beta|experimental|deprecated|invariant)"
)
Pair = collections.namedtuple("Pair", "a b")


def round_trip(obj):
    return ipcrc.receive(ipcrc.share(obj))


def hashed_by_identity(base, *value):
    return type("Key", (base,), {"__hash__": object.__hash__, "__eq__": object.__eq__})(*value)


def tuple_with(name, fields, items):
    return type(name, (tuple,), {"_fields": fields})(items)


def quantized(dtype):
    return torch.quantize_per_tensor(torch.ones(2, 4), 0.5, 1, dtype)


def per_channel(zero_points):
    return torch.quantize_per_channel(torch.ones(2, 4), torch.ones(2), zero_points, 0, torch.quint8)


UNUSUAL_TENSORS = {
    "no components": lambda: torch.nested.nested_tensor([]),
    "empty components": lambda: torch.nested.nested_tensor([torch.ones(0, 2)]),
    "scalar components": lambda: torch.nested.nested_tensor([torch.tensor(1.0)] * 2),
    "transposed nested": lambda: KINDS["nested"]("cpu").transpose(1, 2),
    "nested chunk": lambda: torch.nested.nested_tensor([torch.arange(8.0).view(2, 4)]).chunk(2, -1)[
        1
    ],
    "transposed jagged": lambda: KINDS["jagged"]("cpu").transpose(1, 2),
    "empty coo": lambda: torch.zeros(0, 3).to_sparse(),
    "scalar coo": lambda: torch.tensor(2.0).to_sparse(),
    "hybrid coo": lambda: torch.ones(2, 3).to_sparse(1),
    "batched csr": lambda: torch.ones(2, 3, 3).to_sparse_csr(),
    "sparse parameter": lambda: nn.Parameter(torch.ones(2, 2).to_sparse()),
    "csr with a gradient": lambda: torch.ones(2, 2).to_sparse_csr().requires_grad_(),
    "qint32": lambda: quantized(torch.qint32),
    "quint4x2": lambda: quantized(torch.quint4x2),
    "quantized slice": lambda: quantized(torch.qint8)[1:, ::2],
    "empty quantized": lambda: quantized(torch.qint8)[:0],
    "quantized parameter": lambda: nn.Parameter(quantized(torch.qint8), requires_grad=False),
    "per channel": lambda: per_channel(torch.tensor([1, 2])),
    "float zero points": lambda: per_channel(torch.tensor([1.0, 2.0])),
}


def contents(obj):
    """What must arrive, as plain values that can be compared."""
    if isinstance(obj, torch.Tensor):
        if obj.is_quantized:
            return obj.dtype, obj.shape, obj.qscheme(), obj.dequantize().tolist()
        return describe(obj)
    if isinstance(obj, dict):
        return [(contents(key), contents(value)) for key, value in obj.items()]
    if isinstance(obj, (list, tuple)):
        return isinstance(obj, list), [contents(item) for item in obj]
    return str.__str__(obj) if isinstance(obj, str) else obj


@pytest.mark.parametrize("name", UNUSUAL_TENSORS)
def test_an_unusual_tensor_arrives(name):
    tensor = UNUSUAL_TENSORS[name]()
    assert contents(round_trip(tensor)) == contents(tensor)


names = st.sampled_from(["a", "b", "a b", "", "class", "_x", "ª", "Batch[Tensor]", "x" * 70])
leaves = (
    st.none()
    | st.integers()
    | st.just(10**90)
    | names
    | names.map(str.encode)
    | st.just(enum.IntEnum("Colour", "RED").RED)
    | st.sampled_from(list(KINDS)).map(lambda name: KINDS[name]("cpu"))
    | st.sampled_from(list(UNUSUAL_TENSORS)).map(lambda name: UNUSUAL_TENSORS[name]())
)
keys = (
    names
    | st.tuples(names)
    | names.map(lambda name: hashed_by_identity(str, name))
    | st.builds(hashed_by_identity, st.sampled_from([list, dict, tuple]))
)
structures = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | inner.map(lambda item: [item, (item, item)])
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict)
        | st.builds(Pair, inner, inner)
        | st.builds(tuple_with, names, st.lists(names, max_size=2) | st.none(), st.tuples(inner))
    ),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(structures)
def test_whatever_is_shared_is_received(structure):
    try:
        ticket = ipcrc.share(structure)
    except ValueError as error:
        # Only its keys can be at fault.
        assert "unhashable" in str(error.__cause__) or "two keys" in str(error.__cause__)
        return
    assert contents(ipcrc.receive(ticket)) == contents(structure)


def test_a_named_tuple_keeps_a_name_that_is_no_identifier():
    got = round_trip(type("Batch[Tensor]", (Pair,), {})(1, 2))
    assert (type(got).__name__, got.b) == ("Batch[Tensor]", 2)


def test_named_tuples_of_one_class_arrive_with_one_class():
    classes = [typing.NamedTuple(f"C{i}", [("x", int)]) for i in range(300)]
    got = round_trip([kind(i) for i in range(2) for kind in classes])
    assert len(set(map(type, got))) == 300


def test_pytorchs_own_values_arrive_as_themselves():
    dtypes = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
    others = [torch.sparse_csr, torch.channels_last, torch.per_channel_affine, torch.Size([2, 3])]
    sent = [*dtypes, *others, *map(torch.device, ["cpu", "cuda", "cuda:7"]), {torch.half: 1}]
    got = round_trip(sent)
    assert got == sent and list(map(type, got)) == list(map(type, sent))


def test_pytorchs_own_named_tuples_arrive_with_their_classes():
    square = torch.eye(3)
    sent = [square.max(0), square.topk(1), torch.linalg.qr(square), pack_sequence([square])]
    got = round_trip(sent)
    assert list(map(type, got)) == list(map(type, sent)) and contents(got) == contents(sent)
    assert got[0].indices.data_ptr() == sent[0].indices.data_ptr()


def test_a_part_that_repeats_is_written_once():
    doubled = [filled(7, "cpu")]
    for _ in range(60):
        doubled = [doubled, doubled]
    long = "x" * MIB, b"x" * MIB, 16**MIB, "\ud800" * (MIB // 4)
    ticket = ipcrc.share([doubled, *long * 1000])
    got, *values = ipcrc.receive(ticket)
    assert len(bytes(ticket)) < 5 * MIB and len(set(map(id, values))) == 4
    assert tuple(values[:4]) == long
    for _ in range(60):
        assert got[0] is got[1]
        got = got[0]
    assert holds(got[0], 7)


def test_repeats_count_towards_the_limit_of_nesting():
    chain = [[]]
    while len(chain) < 99:
        chain.append([chain[-1]])
    assert round_trip(chain) == chain
    with pytest.raises(ValueError, match="100 levels"):
        ipcrc.share([*chain, [chain[-1]]])


def test_a_key_is_spelled_out_only_for_an_error_and_briefly():
    class Key(str):
        def __repr__(self):
            pytest.fail("nothing is wrong")

    assert round_trip({Key("k"): KINDS["coo"]("cpu")})["k"].is_sparse
    with pytest.raises(TypeError, match=r"^obj\['x{,200}\.\.\.x{,200}'\] is of type set"):
        ipcrc.share({"x" * MIB: set()})


def test_an_expanded_tensor_needs_no_memory_for_its_shape():
    for tensor in torch.ones(1, 1), quantized(torch.qint8)[:1, :1]:
        assert round_trip(tensor.expand(2**30, 2**30)).shape == (2**30, 2**30)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError, RuntimeError])
def test_a_receive_that_fails_while_it_rebuilds_spends_nothing(monkeypatch, fault):
    def fail(*_):
        raise fault

    ticket = ipcrc.share(Pair(filled(7, "cpu"), 1))
    with monkeypatch.context() as patch, pytest.raises(fault):
        patch.setattr(_structure.Assembler, "__call__", fail)
        ipcrc.receive(ticket)
    assert [block.unopened for block in ipcrc.holders()] == [1]
    assert holds(ipcrc.receive(ticket).a, 7)
