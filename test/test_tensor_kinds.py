"""Every kind of tensor arrives whole, by stock calls and by ticket."""

import pytest
import torch
from torch import nn

import torch_ipcrc as ipcrc

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(prototype|beta|experimental|deprecated|invariant)"
)

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {v for v in vars(torch).values() if isinstance(v, torch.dtype)} - QUANTIZED, key=str
)


def numbers(device, *size):
    tensor = ipcrc.empty(*size, device=device)
    return tensor.copy_(torch.arange(tensor.numel()).view(size))


def nested(device, layout):
    return torch.nested.nested_tensor(
        [torch.ones(2, 3), torch.zeros(4, 3)], layout=layout, device=device
    )


KINDS = {
    "transposed": lambda d: numbers(d, 3, 4).t(),
    "strided slice": lambda d: numbers(d, 6, 6)[1::2, 2:5],
    "expanded": lambda d: numbers(d, 1, 3).expand(4, 3),
    "channels last": lambda d: numbers(d, 2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "scalar": lambda d: numbers(d, 4)[2],
    "empty": lambda d: ipcrc.empty(0, 3, device=d),
    "empty view": lambda d: numbers(d, 4)[2:2],
    "requires grad": lambda d: numbers(d, 4).requires_grad_(),
    "parameter": lambda d: nn.Parameter(numbers(d, 4)),
    "frozen parameter": lambda d: nn.Parameter(numbers(d, 4).int(), requires_grad=False),
    "coo": lambda d: numbers(d, 4, 4).to_sparse(),
    "uncoalesced coo": lambda d: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), device=d),
    "csr": lambda d: numbers(d, 4, 4).to_sparse_csr(),
    "csc": lambda d: numbers(d, 4, 4).to_sparse_csc(),
    "bsr": lambda d: numbers(d, 4, 4).to_sparse_bsr((2, 2)),
    "bsc": lambda d: numbers(d, 4, 4).to_sparse_bsc((2, 2)),
    "nested": lambda d: nested(d, torch.strided),
    "jagged": lambda d: nested(d, torch.jagged),
}


def describe(tensor):
    facts = [type(tensor), tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad]
    if tensor.is_nested:
        return facts + [part.tolist() for part in tensor.unbind()]
    if tensor.layout is torch.strided:
        return [*facts, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.tolist()]
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    return [*facts, tensor.shape, coalesced, tensor.to_dense().tolist()]


@pytest.fixture(params=["stock", "ticket"])
def hand_over(request, spawn):
    """Makes an object the variable `got` of a new peer, and returns the peer."""

    def hand_over(obj):
        peer = spawn()
        peer.run("from test_tensor_kinds import describe")
        if request.param == "stock":
            peer.run(got=obj)
        else:
            peer.run("got = ipcrc.receive(ticket)", ticket=ipcrc.share(obj))
        return peer

    return hand_over


@pytest.mark.no_standin("kernels")
def test_every_kind_arrives_as_it_was(device, hand_over):
    tensors = {name: make(device) for name, make in KINDS.items()}
    arrived = hand_over(tensors).get("{name: describe(t) for name, t in got.items()}")
    assert arrived == {name: describe(tensor) for name, tensor in tensors.items()}


def test_every_dtype_arrives_with_its_bytes(device, hand_over):
    raw = [
        ipcrc.empty(32, dtype=torch.uint8, device=device).fill_(i % 2) for i in range(len(DTYPES))
    ]
    peer = hand_over([bytes_.view(dtype) for bytes_, dtype in zip(raw, DTYPES, strict=True)])
    assert peer.get("[t.dtype for t in got]") == DTYPES
    assert peer.get("[t.view(torch.uint8).tolist() for t in got]") == [r.tolist() for r in raw]


def test_views_of_one_storage_stay_views(device, hand_over):
    base = numbers(device, 4, 4)
    peer = hand_over([base[0], base.t()])
    assert peer.get("got[0].fill_(-1).tolist() == got[1][:, 0].tolist() == [-1] * 4")
    assert base[0].tolist() == [-1] * 4


@pytest.mark.no_standin("kernels")
def test_a_tensor_that_was_wrapped_anew_can_be_sent(device, hand_over):
    base = numbers(device, 1024)
    peer = hand_over(torch.from_dlpack(base[200:203]))
    assert peer.get("got.neg_().tolist()") == base[200:203].tolist() == [-200, -201, -202]


@pytest.mark.no_standin("kernels")
def test_a_ticket_keeps_the_lazy_conjugate_and_negation(device):
    conjugate = torch.tensor([1 + 2j], device=device).conj()
    got = ipcrc.receive(ipcrc.share([conjugate, conjugate.imag]))
    assert [tensor.clone().item() for tensor in got] == [1 - 2j, -2]


@pytest.mark.no_standin("kernels")
def test_a_ticket_shares_sparse_and_nested_values_without_a_copy(device):
    for name in "coo", "csr", "nested", "jagged":
        tensor = KINDS[name](device)
        ticket = ipcrc.share(tensor)
        assert ipcrc.ref_count(tensor) == 2
        assert ipcrc.receive(ticket).values().data_ptr() == tensor.values().data_ptr(), name


def test_a_jagged_tensor_pads_to_the_same_length_in_its_receiver():
    sent = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    assert ipcrc.receive(ipcrc.share(sent)).to_padded_tensor(0).shape == (2, 4, 3)


def test_a_ticket_carries_quantized_and_meta_tensors():
    weights = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    scales, zeros = torch.tensor([0.5, 0.25]), torch.tensor([1, 2])
    sent = [
        torch.quantize_per_tensor(weights, 0.5, 3, torch.qint8),
        torch.quantize_per_channel(weights, scales, zeros, 0, torch.quint8),
        torch.empty(2, 3, device="meta"),
    ]
    *quantized, meta = ipcrc.receive(ipcrc.share(sent))
    assert [tensor.dequantize().tolist() for tensor in quantized] == [weights.tolist()] * 2
    assert meta.is_meta and meta.shape == (2, 3)
