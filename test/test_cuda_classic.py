"""Classic memory: that of cudaMalloc, in the one heap and the one ledger."""

import pytest
from peers import eventually, run_python

import torch_ipcrc as ipcrc

pytestmark = pytest.mark.cuda

PREAMBLE = """
import ctypes, pickle, pytest
from multiprocessing.reduction import ForkingPickler
from libcuda import call, result_of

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
def test_it_can_be_opened_for_another_gpu(start):
    owner, holder = start("made = classic(1)"), start()
    holder.run(
        """
        rebuild, arguments = pickle.loads(data)
        held = rebuild(*arguments[:6], 1, *arguments[7:])
        assert held.device.index == 1 and holds(held.add_(1), 2)
        """,
        data=owner.get("pickle.dumps(torch.multiprocessing.reductions.reduce_tensor(made))"),
    )
