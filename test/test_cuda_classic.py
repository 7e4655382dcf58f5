"""Classic memory: that of cudaMalloc, in the one heap and the one ledger."""

import time

import pytest
from peers import eventually, run_python

import torch_ipcrc as ipcrc

pytestmark = pytest.mark.cuda

PREAMBLE = """
import ctypes, pickle, pytest
from multiprocessing.reduction import ForkingPickler
from libcuda import call, contexts, result_of

def is_classic(tensor):
    torch.cuda.mem_get_info()
    handle, address = ctypes.create_string_buffer(64), ctypes.c_uint64(tensor.data_ptr())
    return result_of("cuIpcGetMemHandle", handle, address) == 0

def classic(value, nbytes=4 * MIB):
    with ipcrc.region("buffers", memory="classic"):
        return filled(value, "cuda", nbytes)
"""


@pytest.fixture
def start(spawn):
    def one(source=""):
        peer = spawn()
        peer.run(PREAMBLE + source)
        return peer

    return one


def test_a_window_says_why_nccl_does_not_get_it(run):
    run(
        """
        from fake_nccl import Job
        job = Job((2, 30))
        reasons = job.add([filled(0, "cuda"), classic(0)])
        assert all("on rank 1, the buffer is classic memory" in reason for reason in reasons)
        assert [rank.calls for rank in job.ranks] == [0, 0]
        """
    )


def test_a_tensor_lies_in_one_allocation_that_cuda_can_export(run):
    run(
        """
        for nbytes in 512, 3 * MIB, 300 * MIB:
            tensor, start, size = classic(1, nbytes), ctypes.c_uint64(), ctypes.c_size_t()
            assert is_classic(tensor) and not is_classic(filled(1, "cuda", nbytes))
            call("cuMemGetAddressRange_v2", ctypes.byref(start), ctypes.byref(size), ctypes.c_uint64(tensor.data_ptr()))
            assert start.value <= tensor.data_ptr() <= start.value + size.value - nbytes
        assert [s["is_expandable"] for s in torch.cuda.memory_snapshot() if s["allocated_size"]] == [False]
        del tensor
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        """
    )


@pytest.mark.gpu
def test_it_takes_the_attribute_that_network_libraries_set(run):
    run(
        """
        tensor, on, sync_memops = classic(1), ctypes.c_uint(1), 6
        call("cuPointerSetAttribute", ctypes.byref(on), sync_memops, ctypes.c_uint64(tensor.data_ptr()))
        """
    )


def test_the_default_region_is_classic_while_the_program_says_so(run):
    run(
        """
        def kinds(settings):
            torch._C._accelerator_setAllocatorSettings(settings)
            return is_classic(filled(1, "cuda")), is_classic(ipcrc.empty(8, device="cuda"))

        assert kinds("max_split_size_mb:64") == (False, False)
        assert kinds("expandable_segments: False") == (True, False)
        assert kinds("max_split_size_mb:128") == (True, False)
        with ipcrc.region("weights"):
            assert not is_classic(filled(1, "cuda"))
        assert kinds("expandable_segments:True") == (False, False)
        """
    )


@pytest.mark.parametrize(
    ("before", "environment", "ours_too"),
    [
        ("", {"TORCH_IPCRC_MEMORY": "classic"}, True),
        ("", {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, False),
        ("os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:False'", {}, False),
    ],
)
def test_the_environment_can_say_so(before, environment, ours_too):
    checks = f"assert is_classic(filled(1, 'cuda')) and is_classic(ipcrc.empty(8, device='cuda')) == {ours_too}"
    run_python(f"import torch\nfrom peers import *\n{PREAMBLE}\n{before}\n{checks}", **environment)


@pytest.mark.parametrize("limit", [20, 64])
def test_a_limit_on_splitting_reserves_what_it_does_on_stock(limit):
    source = """
        import random, torch
        {}
        sizes, live = random.Random(0), []
        for _ in range(200):
            if len(live) > 4:
                del live[sizes.randrange(len(live))]
            nbytes = sizes.choice([2, 4, 15, 30, 70, 80, 100, 200]) * 2**20
            live.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
            print(torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
        """
    settings = {"PYTORCH_ALLOC_CONF": f"expandable_segments:False,max_split_size_mb:{limit}"}
    stock, ours = (
        run_python(source.format(line), **settings) for line in ("", "import torch_ipcrc")
    )
    assert ours.stdout == stock.stdout


def test_the_environment_at_the_start_of_cuda_counts_unless_a_call_has_said_otherwise():
    for at_import, before, expected in [
        (True, "os.environ[name] = 'expandable_segments:False'", True),
        (False, "os.environ[name] = 'expandable_segments:True'", False),
        (False, "torch._C._accelerator_setAllocatorSettings('expandable_segments:True')", False),
    ]:
        checks = f"name = 'PYTORCH_ALLOC_CONF'\n{before}\nassert is_classic(filled(1, 'cuda')) == {expected}"
        run_python(
            f"import torch\nfrom peers import *\n{PREAMBLE}\n{checks}",
            PYTORCH_ALLOC_CONF=f"expandable_segments:{at_import}",
        )


@pytest.mark.standin
@pytest.mark.parametrize("owner_ends", [False, True])
def test_a_holder_answers_its_peers_while_a_close_waits_for_its_kernels(start, owner_ends):
    owner, holder, third = start(), start("made = classic(2); finish('cuda')"), start()
    holder.run("ipcrc.receive(ticket); finish('cuda')", ticket=owner.get("ipcrc.share(classic(1))"))
    ticket = holder.get("ipcrc.share(made)")
    holder.run("finish('cuda'); let_go = hold()")
    if owner_ends:
        owner.kill()
    else:
        owner.run("finish('cuda'); torch.cuda.empty_cache()")
    time.sleep(0.2)
    assert third.get("holds(ipcrc.receive(ticket, timeout=3), 2)", ticket=ticket)

    holder.run("let_go(); torch.cuda.empty_cache()")
    assert holder.get("ipcrc.stats()['imported_bytes']") == 0


def test_it_is_counted_across_processes_and_kills(start):
    owner, holder, third = start("made = classic(1)"), start(), start()
    holder.run("held = pickle.loads(data)", data=owner.get("bytes(ForkingPickler.dumps(made))"))
    third.run(
        "held = ipcrc.receive(ticket); held.fill_(2); finish('cuda')",
        ticket=holder.get("ipcrc.share(held)"),
    )
    owner.run(
        "assert holds(made, 2); del made; [classic(-1) for _ in range(8)]; torch.cuda.empty_cache()"
    )
    assert holder.get("holds(held, 2), ipcrc.ref_count(held)") == (True, 2)

    third.kill()
    holder.run("del held; finish('cuda')")
    eventually(lambda: owner.get("ipcrc.holders() == []"))
    assert owner.get("torch.cuda.empty_cache(), torch.cuda.memory_reserved()") == (None, 0)
    assert holder.get("ipcrc.stats()['imported_bytes']") == 0
    assert holder.get(
        "holds(ipcrc.receive(ticket), 3)", ticket=owner.get("ipcrc.share(classic(3))")
    )


def test_it_outlives_its_owner_but_cannot_be_sent_on_then(start):
    owner, holder = start(), start()
    holder.run(
        "held = ipcrc.receive(ticket); finish('cuda')", ticket=owner.get("ipcrc.share(classic(1))")
    )
    owner.kill()
    assert holder.get("holds(held, 1)")
    with pytest.raises(ipcrc.PeerGoneError, match="classic memory, which can't be opened once"):
        start().run("ipcrc.receive(ticket)", ticket=holder.get("ipcrc.share(held)"))


def test_it_stays_awake_with_one_warning_in_its_owner_and_its_holders(start):
    owner, holder = start("kept, other = classic(1, 12 * MIB), filled(2, 'cuda')"), start()
    holder.run("kept = ipcrc.receive(ticket)", ticket=owner.get("ipcrc.share(kept)"))
    for peer, released in (owner, 4 * 2**20), (holder, 0):
        peer.run(
            """
            with pytest.warns(RuntimeWarning, match="12 MiB stays awake. It is classic memory"):
                assert ipcrc.sleep() == released
            assert holds(kept, 1)
            """,
            released=released,
        )


def test_a_graph_can_be_captured_in_it(run):
    run(
        """
        graph, source = torch.cuda.CUDAGraph(), classic(1)
        with ipcrc.region("buffers", memory="classic"), torch.cuda.graph(graph):
            copy = source.clone()
        source.fill_(2), graph.replay()
        assert is_classic(copy) and holds(copy, 2)
        del graph, copy, source
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        """
    )


@pytest.mark.standin
def test_it_is_opened_in_the_context_of_the_gpu_that_it_is_for(start):
    owner, holder = start("made = classic(1)"), start()
    sent = "pickle.dumps(torch.multiprocessing.reductions.reduce_tensor(made))"
    holder.run(
        """
        def opened(data, device):
            rebuild, arguments = pickle.loads(data)
            return rebuild(*arguments[:6], device, *arguments[7:])

        torch.cuda.set_device(1)
        held = opened(first, 1)
        assert held.device.index == 1 and holds(held.add_(1), 2) and contexts() == [1]
        finish("cuda:1")
        del held
        held = opened(second, 0)
        assert holds(held.add_(1), 3)
        finish("cuda:0")
        assert holds(opened(third, 1).add_(1), 4)
        """,
        **{name: owner.get(sent) for name in ("first", "second", "third")},
    )
