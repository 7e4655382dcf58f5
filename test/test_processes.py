"""Forks, execs, exits and other users."""

import os
import sys
import time

import pytest
import torch
from peers import (
    PATIENCE_S,
    context,
    eventually,
    filled,
    holds,
    overwrite_free_memory,
    run_command,
    run_python,
)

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


def test_an_exit_with_everything_alive_is_clean_and_lingers_for_an_unopened_message(device):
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
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 8192\.00 GiB"):
        ipcrc.empty(2**43, dtype=torch.uint8, device="cpu")
    assert holds(filled(1, "cpu"), 1)


def test_leaving_a_loader_early_does_not_wait_for_its_unread_batches(device, tmp_path):
    script = tmp_path / "loader.py"
    script.write_text(
        f"""if True:
        from peers import *
        def collate(items):
            return filled(items[0], {device!r}, 4096)
        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                range(99), num_workers=2, collate_fn=collate, multiprocessing_context=context
            )
            batches = iter(loader)
            read, workers = [next(batches) for _ in range(3)], batches._workers
            eventually(lambda: len(batches._task_info[3]) > 1 or not batches._data_queue.empty())
            terminated = []
            for worker in workers:
                worker.terminate = lambda: terminated.append(worker.kill())
            del batches
            assert terminated == [] and [worker.exitcode for worker in workers] == [0, 0]
            assert all(holds(batch, i) for i, batch in enumerate(read))
        """
    )
    done = run_command([sys.executable, "-W", "ignore", script], TORCH_IPCRC_LINGER=1000)
    assert done.stderr == ""


def test_an_exit_does_not_wait_for_a_queue_that_nobody_is_left_to_read():
    run_python(
        """
        from peers import *
        queue = context.Queue()
        queue.put(filled(7, "cpu"))
        eventually(lambda: ipcrc.holders())
        signal.alarm(30)
        """,
        TORCH_IPCRC_LINGER=1000,
    )


def test_an_exit_does_not_wait_for_the_tasks_of_a_pool_that_was_left_early():
    run_python(
        """
        from peers import *
        with torch.multiprocessing.get_context("fork").Pool(1, signal.pause) as pool:
            pool.map_async(len, [filled(7, "cpu") for _ in range(50)], 1)
            eventually(lambda: len(ipcrc.holders()) == 50)
            # Otherwise the pool opens its own tasks for as long as this thread lives.
            pool._taskqueue.put(None)
            pool._task_handler.join()
        assert ipcrc.holders()
        signal.alarm(30)
        """,
        TORCH_IPCRC_LINGER=1000,
    )


def put_and_abandon(queue):
    queue.put(filled(7, "cpu"))
    eventually(lambda: ipcrc.holders())
    queue.cancel_join_thread()
    ipcrc._sharing._exit.settings = lambda: ipcrc._settings.Settings(linger=1000)


def test_a_join_does_not_wait_for_a_queue_that_the_child_has_abandoned():
    queue = context.Queue()
    child = context.Process(target=put_and_abandon, args=(queue,), daemon=True)
    child.start()
    child.join(PATIENCE_S)
    assert child.exitcode == 0


def test_a_daemon_thread_that_is_sending_does_not_abort_the_exit():
    done = run_python(
        """
        import threading
        from peers import *
        def send(tensor):
            while True:
                torch.multiprocessing.reductions.reduce_tensor(tensor)
        threading.Thread(target=send, args=[filled(7, "cpu")], daemon=True).start()
        eventually(lambda: ipcrc.holders())
        """,
        TORCH_IPCRC_LINGER=0,
    )
    assert done.stderr == ""
