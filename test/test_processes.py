"""Forks, execs, exits and other users."""

import os
import time

import pytest
import torch
from peers import eventually, filled, holds, overwrite_free_memory, run_python

import torch_ipcrc as ipcrc


def test_a_forked_child_releases_nothing_of_its_parents(spawn):
    holder = spawn()
    holder.run(
        """
        own = filled(8, "cpu")
        if (child := os.fork()) == 0:
            del received, own
            junk = overwrite_free_memory("cpu")
            ipcrc.empty_cache()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        """,
        received=filled(7, "cpu"),
    )
    junk = overwrite_free_memory("cpu")
    assert holder.get("holds(received, 7) and holds(own, 8)") and holds(junk[0], -1)


def test_a_forked_child_keeps_no_descriptor_of_ours_and_shares_from_its_own_heap():
    run_python(
        """
        from peers import *
        def ours():
            links = (Path(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
            return [link for link in links if link.exists() and "ipcrc" in os.readlink(link)]
        def child(queue, ticket):
            assert ours() == []
            queue.put(filled(ipcrc.receive(ticket)[0].item() + 1, "cpu"))
        fork = torch.multiprocessing.get_context("fork")
        queue, ticket = fork.Queue(), ipcrc.share(filled(7, "cpu"))
        assert ours() != []
        worker = fork.Process(target=child, args=(queue, ticket))
        worker.start()
        assert holds(queue.get(timeout=PATIENCE_S), 8)
        worker.join()
        assert worker.exitcode == 0
        """,
    )


def test_a_holder_that_execs_gives_its_blocks_back(spawn):
    holder = spawn()
    holder.run(t=filled(7, "cpu"))
    with pytest.raises((EOFError, ConnectionError)):
        holder.run(
            "os.set_inheritable(sys._getframe(1).f_locals['pipe'].fileno(), False); os.execlp('sleep', 'sleep', '60')"
        )
    assert ipcrc.holders()[0].pids == [holder.pid]
    eventually(lambda: ipcrc.holders() == [])


def test_an_exit_with_everything_alive_is_clean_and_lingers_no_longer_than_told(device):
    done = run_python(
        f"""
        from peers import *
        kept = filled(7, {device!r})
        ticket = ipcrc.share(kept, readers=2)
        received = ipcrc.receive(ticket)
        print(time.monotonic())
        """,
        TORCH_IPCRC_LINGER=1,
    )
    assert done.stderr == ""
    assert time.monotonic() - float(done.stdout) >= 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_nothing_unless_allowed():
    source = """
        from peers import *
        ticket = ipcrc.share(torch.full((4,), 7))
        if (child := os.fork()) == 0:
            os.setuid(65534)
            try:
                print(ipcrc.receive(ticket).tolist(), flush=True)
            except ipcrc.IpcError as error:
                print(error, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        ticket.revoke()
        """
    assert "start it with TORCH_IPCRC_ALLOW_UIDS=65534." in run_python(source).stdout
    assert run_python(source, TORCH_IPCRC_ALLOW_UIDS="12,65534").stdout == "[7, 7, 7, 7]\n"


def test_the_host_heap_runs_out_with_an_error_that_can_be_caught():
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 8 TiB"):
        ipcrc.empty(2**43, dtype=torch.uint8, device="cpu")
    assert holds(filled(1, "cpu"), 1)
