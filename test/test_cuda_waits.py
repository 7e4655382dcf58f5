"""Work that is queued behind a stream that stands still. Nothing here may wait for that stream."""

import concurrent.futures
import time

import pytest

pytestmark = pytest.mark.cuda

PREAMBLE = """
import ctypes
from libcuda import call, output_of

holds(filled(0, "cuda").copy_(filled(1, "cuda")).clone(), 1)
"""


def test_a_side_stream_can_read_a_freed_block_however_far_its_extent_has_moved(run):
    run(
        """
        side = torch.cuda.Stream()
        torch.cuda.empty_cache()
        freed, kept = zip(*[(filled(i, "cuda", 32 * MIB), filled(i, "cuda")) for i in range(3)])
        copies = [filled(-1, "cuda", 32 * MIB) for _ in freed]
        torch.cuda.synchronize()
        with held(side):
            with torch.cuda.stream(side):
                for i in range(3):
                    copies[i].copy_(freed[i])
            del freed
            moves = torch.cuda.memory_stats()["num_device_free"]
            later = [torch.empty(size * MIB, dtype=torch.uint8, device="cuda") for size in [96] + [4] * 300]
            assert torch.cuda.memory_stats()["num_device_free"] > moves
        torch.cuda.synchronize()
        assert all(holds(copies[i], i) for i in range(3))
        """
    )


def test_idle_pinned_memory_stays_pinned_unless_a_limit_is_set(run):
    run(
        """
        backup = [torch.empty(128 * MIB, dtype=torch.uint8, pin_memory=True) for _ in range(9)]
        with held():
            del backup
            time.sleep(0.6)
        torch.cuda.synchronize()
        time.sleep(0.2)
        assert ipcrc.pinned.stats()["idle_bytes"] >= 9 * 128 * MIB
        """
    )


def test_a_ticket_of_thousands_of_tensors_opens_while_its_sender_stands_still(spawn):
    owner, holder = spawn(), spawn()
    owner.run("tensors = [filled(0, 'cuda', 512) for _ in range(3000)]; let_go = hold()")
    holder.run(PREAMBLE)
    ticket = owner.get("tensors[-1].fill_(7) is None or ipcrc.share(tensors)")
    holder.run("tensors = ipcrc.receive(ticket)", ticket=ticket)
    assert not holder.get("torch.cuda.current_stream().query()")
    owner.run("let_go()")
    assert holder.get("holds(tensors[-1], 7)")


@pytest.mark.parametrize("sends", [600, 3000])
def test_a_fence_far_behind_others_arrives_with_no_help_from_its_senders_threads(spawn, sends):
    owner, holder = spawn(), spawn()
    owner.run("tensor = filled(0, 'cuda'); torch.cuda.synchronize(); let_go = hold()")
    holder.run(PREAMBLE)
    owner.run("for _ in range(sends): ipcrc.share(tensor).revoke()", sends=sends)
    holder.run("tensor = ipcrc.receive(ticket)", ticket=owner.get("ipcrc.share(tensor.fill_(7))"))
    # Each makes its stream wait for the other's, and then one more waits in the driver.
    owner.run("back = ipcrc.receive(ticket)", ticket=holder.get("ipcrc.share(filled(8, 'cuda'))"))
    owner.run(
        """
        import threading
        pinned = torch.empty(4 * MIB, dtype=torch.uint8)
        from libcuda import call
        call("cuMemHostRegister_v2", pinned.data_ptr(), pinned.nbytes, 0)
        threading.Timer(0.3, let_go).start()
        call("cuMemHostUnregister", pinned.data_ptr())
        """
    )
    assert owner.get("holds(back, 8)") and holder.get("holds(tensor, 7)")
    assert holder.get("ipcrc.stats()['waits_given_up']") == 0


def test_a_tensor_that_was_opened_on_a_stream_outlives_that_stream(spawn):
    owner, holder = spawn(), spawn()
    preamble = (
        PREAMBLE
        + "handle = output_of('cuStreamCreate', 1); own = torch.cuda.ExternalStream(handle)\n"
    )
    owner.run(
        preamble
        + "t = filled(7, 'cuda'); torch.cuda.synchronize()\nwith torch.cuda.stream(own): ticket = ipcrc.share(t)"
    )
    owner.run("call('cuStreamDestroy_v2', handle); del t")
    holder.run(preamble + "copy = filled(0, 'cuda'); torch.cuda.synchronize()")
    holder.run(
        """
        with torch.cuda.stream(own):
            t = ipcrc.receive(ticket)
            let_go = hold()
            copy.copy_(t)
        call("cuStreamDestroy_v2", handle)
        del t
        """,
        ticket=owner.get("ticket"),
    )
    assert not owner.get("ticket.wait_released(0.1)")
    holder.run("let_go()")
    assert owner.get("ticket.wait_released(20)")
    assert holder.get("holds(copy, 7)")


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["floats.sort()", "floats @ floats", "torch.cuda.empty_cache()"])
def test_a_block_opens_while_its_owner_waits_in_the_driver(spawn, call):
    owner, holder = spawn(), spawn()
    holder.run(PREAMBLE)
    owner.run(
        """
        import threading
        floats, tensor = torch.ones(64, 64, device="cuda"), filled(7, "cuda", 64 * MIB)
        filled(0, "cuda", 64 * MIB)
        torch.cuda.synchronize()
        ticket, let_go = ipcrc.share(tensor), hold(torch.cuda.Stream())
        """
    )
    ticket = owner.get("ticket")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(owner.run, f"threading.Timer(6, let_go).start(); {call}")
        time.sleep(2)
        holder.run("tensor = ipcrc.receive(ticket, timeout=3)", ticket=ticket)
    assert holder.get("holds(tensor, 7)")
