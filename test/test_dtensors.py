"""A DTensor arrives as its sender's shard, whatever process groups the receiver has."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from peers import Peer
from ranks import Ranks
from registered_classes import Scaled
from torch import nn

import torch_ipcrc as ipcrc

# Rank 1 of six, which stands at (0, 1). Its group carries no data, so it needs no other process.
SENDER = """
    import torch.distributed as dist
    from registered_classes import Scaled
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
    from torch.distributed.tensor._dtensor_spec import ShardOrderEntry
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=6)
    mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))

    def shard(*placements, mesh=mesh):
        return DTensor.from_local(torch.arange(4.0).view(2, 2), mesh, placements)
    """
FACTS = """[
    (t.shape, t.stride(), t.dtype, repr(t.placements), repr(t._spec.shard_order),
     t.to_local().tolist(), t.requires_grad, isinstance(t, torch.nn.Parameter),
     (m := t.device_mesh).shape, m.mesh_dim_names, m.mesh.tolist(), m.device_type,
     tuple(m.get_coordinate()), m.get_rank(), m.get_local_rank(m.ndim - 1))
    for t in tensors
]"""


@pytest.fixture(scope="module")
def sender():
    peer = Peer()
    peer.run(SENDER)
    yield peer
    peer.kill()


@pytest.fixture
def mesh_as_rank():
    """Gives this process a group and a mesh like the sender's, for one test."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def join(rank):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=6)
        return init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))

    yield join
    dist.destroy_process_group()


def received(sender, expression):
    return ipcrc.receive(sender.get(f"ipcrc.share({expression})"))


def facts(tensors):
    return eval(FACTS, {"torch": torch, "tensors": tensors})


def test_every_placement_arrives_in_a_process_that_has_no_group(sender):
    sender.run(
        """
        tensors = [
            shard(Replicate(), Shard(1)),
            shard(Partial("max"), Replicate()),
            shard(_StridedShard(0, split_factor=3), Shard(0)),
            shard(Shard(0), Shard(0)),
            shard(Shard(0), mesh=mesh["dp"]).norm(),
            torch.nn.Parameter(shard(Shard(0), mesh=mesh["tp"])),
        ]
        tensors[3]._spec.shard_order = (ShardOrderEntry(0, (1, 0)),)
        """
    )
    got = received(sender, "tensors")
    assert facts(got) == sender.get(FACTS) and not dist.is_initialized()
    assert got[0].device_mesh is got[1].device_mesh
    assert got[0].device_mesh["tp"] == got[5].device_mesh
    for again in (
        copy.deepcopy(got[:1]),
        pickle.loads(pickle.dumps(got[:1])),
        ipcrc.receive(ipcrc.share(got)),
    ):
        assert facts(again) == facts(got)[: len(again)]


def test_local_ops_work_and_a_collective_raises(sender):
    got = received(sender, "shard(Shard(0), Shard(1))")
    for add in torch.add, torch.compile(lambda a, b: a + b, backend="eager"):
        assert add(got, got).to_local().tolist() == [[0, 2], [4, 6]]
    for call in got.full_tensor, lambda: got.device_mesh.get_group("tp"):
        with pytest.raises(ipcrc.IpcError, match="no process groups"):
            call()


def test_a_shard_can_be_a_registered_subclass(sender):
    sender.run(
        """
        wrapped = shard(Shard(0), Shard(1))
        wrapped._local_tensor = ipcrc.register(Scaled)(torch.ones(2, 2), torch.ones(1))
        """
    )
    ipcrc.register(Scaled)
    with torch.no_grad():
        assert received(sender, "wrapped").to_local().codes.tolist() == [[1, 1], [1, 1]]


def test_an_equal_mesh_is_used_only_inside_its_with_block(sender, mesh_as_rank):
    mesh = mesh_as_rank(1)
    both = "[shard(Shard(0), Shard(1)), shard(Shard(0), mesh=mesh['tp'])]"
    outside, _ = received(sender, both)
    with mesh:
        inside, sliced = received(sender, both)
    assert inside.device_mesh is mesh and sliced.device_mesh == mesh["tp"]
    # DTensor's cache of ops must not take one for the other.
    assert (-outside).device_mesh == outside.device_mesh != mesh
    assert (-inside).device_mesh == mesh and (-inside).full_tensor().shape == (4, 6)


def test_a_shard_keeps_its_coordinate_in_a_rank_that_has_another(sender, mesh_as_rank):
    with mesh_as_rank(5) as mesh:
        got = received(sender, "shard(Shard(0), Shard(1))")
    assert got.device_mesh != mesh and tuple(got.device_mesh.get_coordinate()) == (0, 1)


@pytest.mark.no_standin("NCCL")
def test_an_fsdp2_state_dict_arrives_on_the_trainers_memory(device, spawn, tmp_path):
    trainers = Ranks(spawn, tmp_path, device, 2)
    trainers.run(
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if device == "cuda":
            torch.zeros(1, device="cuda:0")
        mesh = init_device_mesh(device, (2,), mesh_dim_names=("dp",))
        torch.manual_seed(0)
        # Five rows are cut unevenly, and one row leaves the second rank an empty shard.
        model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1)).to(device)
        whole = [parameter.tolist() for parameter in model.parameters()]
        fully_shard(model, mesh=mesh)
        tensors = list(model.state_dict().values())
        """
    )
    tickets = trainers.get("ipcrc.share([model.state_dict(), model[0].weight], readers=2)")
    shards, parameters = zip(*map(ipcrc.receive, tickets), strict=True)
    assert [facts(state.values()) for state in shards] == trainers.get(FACTS)
    assert all(isinstance(one, nn.Parameter) and one.requires_grad for one in parameters)

    def joined():
        return [torch.cat([one[name].to_local() for one in shards]).tolist() for name in shards[0]]

    before = joined()
    assert before == trainers[0].get("whole")
    for trainer, ticket in zip(trainers.peers, tickets, strict=True):
        trainer.run("own, _ = ipcrc.receive(ticket)", ticket=ticket)
    trainers.run(
        """
        model(torch.ones(2, 4, device=device)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1, foreach=False).step()
        whole = [tensor.full_tensor().tolist() for tensor in own.values()]
        """
    )
    assert before != joined() == trainers[0].get("whole")
