"""Two devices, in one process and in several. Each test has processes of its own."""

import pytest
import torch

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices"),
]

PREAMBLE = """
import pickle, pytest
from libcuda import call
from multiprocessing.reduction import ForkingPickler
from torch.multiprocessing.reductions import reduce_tensor

def zero_from(device, tensor):
    '''This device itself writes, which a copy between devices need not make it do.'''
    with torch.cuda.device(device):
        torch.cuda.synchronize(tensor.device), torch.cuda.synchronize()
        call("cuMemsetD8Async", tensor.data_ptr(), 0, tensor.nbytes, None)
        torch.cuda.synchronize()

def rebuilt_for(device, reduced):
    '''As vLLM's and SGLang's weight updates do.'''
    rebuild, items = reduced
    return rebuild(*items[:6], device, *items[7:])
"""


@pytest.fixture
def start(spawn):
    """Starts a peer with these environment variables, which CUDA reads at its first call."""

    def start(**environment):
        peer = spawn()
        peer.run(f"os.environ.update(environment)\n{PREAMBLE}", environment=environment)
        return peer

    return start


def test_each_device_has_its_own_heap_statistics_and_limit(run):
    run(
        """
        torch.cuda.set_per_process_memory_fraction(32 * MIB / torch.cuda.mem_get_info(1)[1], 1)
        first, second = filled(1, "cuda:0", 64 * MIB), filled(2, "cuda:1")
        assert [torch.cuda.memory_allocated(d) for d in (0, 1)] == [64 * MIB, 4 * MIB]
        segments = torch.cuda.memory_snapshot()
        assert [(s["device"], s["address"]) for s in segments] == [(0, first.data_ptr()), (1, second.data_ptr())]
        with pytest.raises(torch.OutOfMemoryError, match="GPU 1"):
            first.to("cuda:1")
        del first, second
        torch.cuda.empty_cache()
        assert [torch.cuda.memory_reserved(d) for d in (0, 1)] == [0, 0]
        """
    )


def test_work_on_the_second_device_makes_no_context_on_the_first(run):
    run(
        """
        torch.cuda.set_device(1)
        host = torch.full((8,), 7).pin_memory()
        assert holds(host.cuda(non_blocking=True), 7)
        del host
        torch.cuda.memory_stats(), torch.cuda.memory_snapshot(), torch.cuda.empty_cache()
        assert contexts() == [1]
        """
    )


def test_peer_access_covers_memory_from_before_and_after_it(run):
    run(
        """
        early = filled(7, "cuda:0")
        assert holds(early.to("cuda:1"), 7) and holds(filled(8, "cuda:1").to("cuda:0"), 8)
        late = filled(7, "cuda:0", 64 * MIB)
        for tensor in early, late:
            zero_from(1, tensor)
            assert holds(tensor, 0)
        """
    )


def test_peer_access_follows_an_extent_that_moves(run):
    run(
        """
        filled(0, "cuda:1").to("cuda:0"), filled(0, "cuda:0").to("cuda:1")
        freed, kept = zip(*[(filled(i, "cuda", 64 * MIB), filled(i, "cuda")) for i in range(3)])
        before = torch.cuda.memory_reserved()
        del freed
        large = filled(7, "cuda", 192 * MIB)
        assert torch.cuda.memory_reserved() == before
        zero_from(1, large)
        assert holds(large, 0)
        """
    )


@pytest.mark.standin
def test_without_peer_access_copies_work_and_opening_for_the_other_device_says_why_not(start):
    owner, holder = (start(STANDIN_NO_PEER_ACCESS="1") for _ in range(2))
    assert owner.get("holds(filled(7, 'cuda:0').to('cuda:1'), 7)")
    holder.run(
        """
        with pytest.raises(RuntimeError, match="GPU 1 has no peer access to the memory of GPU 0"):
            rebuilt_for(1, reduced)
        assert holds(rebuilt_for(0, reduced).to("cuda:1"), 7)
        """,
        reduced=owner.get("reduce_tensor(filled(7, 'cuda:0'))"),
    )


def test_a_stream_of_another_device_holds_a_block_back(run):
    run(
        """
        tensor, other = filled(7, "cuda:0"), torch.cuda.Stream(1)
        address = tensor.data_ptr()
        with held(other):
            tensor.record_stream(other)
            del tensor
            junk = filled(-1, "cuda:0")
            assert junk.data_ptr() != address
        other.synchronize()
        assert filled(0, "cuda:0").data_ptr() == address
        """
    )


def test_a_pinned_block_waits_for_its_copies_to_both_devices(run):
    run(
        """
        def pin(value):
            return torch.full((MIB,), value, dtype=torch.int32, pin_memory=True)
        block, targets = pin(7), [filled(0, f"cuda:{d}") for d in (0, 1)]
        with held(torch.cuda.current_stream(1)):
            for target in targets:
                target.copy_(block, non_blocking=True)
            del block
            finish("cuda:0")
            junk = [pin(-1) for _ in range(4)]
        assert all(holds(target, 7) for target in targets)
        eventually(lambda: ipcrc.pinned.stats()["pending_bytes"] == 0)
        """
    )


def test_a_capture_on_one_device_leaves_the_other_alone(run):
    run(
        """
        x, graph, stream = filled(1, "cuda:1"), torch.cuda.CUDAGraph(), torch.cuda.Stream(1)
        with torch.cuda.device(1), torch.cuda.graph(graph, stream=stream):
            y, eager = x + 1, filled(5, "cuda:0")
        pools = {(s["device"], s["segment_pool_id"]) for s in torch.cuda.memory_snapshot()}
        assert pools == {(0, (0, 0)), (1, (0, 0)), (1, graph.pool())}
        assert holds(eager, 5)
        with torch.cuda.device(1):
            graph.replay()
        assert holds(y, 2)
        """
    )


def test_each_device_has_its_own_workspace(run):
    run(
        """
        os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
        for a in [torch.ones(64, 64, device=d) for d in (0, 1)]:
            a @ a
        assert sorted(w.device.index for w in ipcrc.cublas.workspaces()) == [0, 1]
        del a
        torch.cuda.empty_cache()
        assert [torch.cuda.memory_reserved(d) for d in (0, 1)] == [0, 0]
        """
    )


@pytest.mark.parametrize(
    ("send", "receive"),
    [
        ("ipcrc.share", "ipcrc.receive"),
        ("(lambda t: bytes(ForkingPickler.dumps(t)))", "pickle.loads"),
    ],
    ids=["ticket", "stock call"],
)
@pytest.mark.parametrize(("visible", "index"), [("0,1", 1), ("1,0", 0), ("1", 0)])
@pytest.mark.standin
def test_a_tensor_opens_on_its_gpu_however_that_is_numbered(start, send, receive, visible, index):
    owner, holder = start(), start(CUDA_VISIBLE_DEVICES=visible)
    message = owner.get(f"{send}(t := filled(7, 'cuda:1'))")
    holder.run(f"t = {receive}(message)", message=message)
    assert holder.get("t.device.index, holds(t, 7), holds(t.fill_(8), 8)") == (index, True, True)
    assert owner.get("holds(t, 8)")
    holder.run("del t")
    owner.run("del t; eventually(lambda: torch.cuda.memory_allocated(1) == 0)")


@pytest.mark.standin
def test_a_ticket_for_a_gpu_that_is_hidden_names_it_and_spends_nothing(start):
    owner, blind = start(), start(CUDA_VISIBLE_DEVICES="0")
    ticket = owner.get("ipcrc.share([filled(6, 'cuda:0'), filled(7, 'cuda:1')])")
    uuid = owner.get("str(torch.cuda.get_device_properties(1).uuid)")
    with pytest.raises(RuntimeError, match=f"GPU-{uuid}, which this process can't see"):
        blind.run("ipcrc.receive(k)", k=ticket)
    assert owner.get("[block.unopened for block in ipcrc.holders()]") == [1, 1]


def test_a_tensor_opened_for_another_device_waits_for_its_sender_and_is_written_there(start):
    owner, holder = start(), start()
    owner.run("t = filled(0, 'cuda:0'); let_go = hold(); t.fill_(7)")
    holder.run("t = rebuilt_for(1, reduced)", reduced=owner.get("reduce_tensor(t)"))
    assert holder.get("t.device.index, torch.cuda.current_stream(1).query()") == (1, False)
    owner.run("let_go()")
    assert holder.get("holds(t, 7), holds(t.fill_(8), 8)") == (True, True)
    assert owner.get("holds(t, 8)")


def test_opening_for_another_device_makes_no_context_on_the_owners(start):
    owner, holder = start(), start()
    owner.run("t = filled(7, 'cuda:0'); finish('cuda:0')")
    holder.run("torch.cuda.set_device(1)")
    holder.run("t = rebuilt_for(1, reduced)", reduced=owner.get("reduce_tensor(t)"))
    assert holder.get("holds(t, 7), contexts()") == (True, [1])
    holder.run("del t; torch.cuda.empty_cache()")
    assert holder.get("contexts()") == [1]


def test_a_received_tensor_is_copied_to_another_device_and_sent_on(start):
    owner, middle, last = start(), start(), start()
    middle.run("t = ipcrc.receive(k)", k=owner.get("ipcrc.share(filled(7, 'cuda:0'))"))
    assert middle.get("holds(t.to('cuda:1'), 7), holds(filled(0, 'cuda:1').copy_(t), 7)") == (
        True,
        True,
    )
    owner.kill()
    last.run("t = rebuilt_for(1, reduced)", reduced=middle.get("reduce_tensor(t)"))
    assert last.get("holds(t, 7)")


def test_a_holders_stream_on_another_device_holds_the_owners_block_back(start):
    owner, holder = start(), start()
    holder.run(
        """
        t, other = ipcrc.receive(k), torch.cuda.Stream(1)
        let_go = hold(other)
        t.record_stream(other)
        del t
        """,
        k=owner.get("(k := ipcrc.share(filled(7, 'cuda:0')))"),
    )
    assert not owner.get("k.wait_released(0.3)")
    holder.run("let_go()")
    assert owner.get("k.wait_released(20)")
