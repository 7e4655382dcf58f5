"""Processes in different PID, network, mount and user namespaces, with one folder in common."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from peers import eventually, python_command, python_environment, run_python

UNSHARE = ["unshare", "--user", "--map-root-user", "--pid", "--net", "--mount", "--kill-child"]
pytestmark = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode != 0,
    reason="this system lets no ordinary user make namespaces",
)

EVALUATE = """
    from peers import *
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
    """


class Container:
    """Sees the folder under a path of its own."""

    def __init__(self, folder, own_path, options):
        own_path.mkdir()
        mount = ["sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"', folder, own_path]
        self.process = subprocess.Popen(
            [*UNSHARE, *options, *mount, *python_command(EVALUATE)],
            env=python_environment(TORCH_IPCRC_DIR=own_path),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def get(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "the container failed, and its error is on stderr"
        return eval(answer)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


@pytest.fixture
def folder():
    """Its path fits in a socket's address, which that of `tmp_path` may not."""
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)


def test_sharing_works_through_the_folder_and_leaves_no_file(device, folder, tmp_path):
    # The first is too long for a socket's address.
    paths = [tmp_path / ("long" * 30), tmp_path / "holder", tmp_path / "third"]
    # CUDA needs a /proc of its own PID namespace, and we must not.
    options = ["--mount-proc"] if device == "cuda" else []
    containers = [Container(folder, path, options) for path in paths]
    owner, holder, third = containers
    try:
        ticket = owner.get(f"bytes(ipcrc.share(filled(7, {device!r})))")
        assert holder.get(f"holds(t := ipcrc.receive({ticket}), 7)")
        forwarded = holder.get("bytes(ipcrc.share(t))")
        assert third.get(f"holds(ipcrc.receive({forwarded}), 7)")

        listing = "from torch_ipcrc._cli import _ps; print(sum('for line' + ' in' in str(r['command']) for r in _ps.processes()))"
        assert int(run_python(listing, TORCH_IPCRC_DIR=folder).stdout) == 3
        assert (
            "set TORCH_IPCRC_DIR on both sides"
            in run_python(f"import torch_ipcrc; torch_ipcrc.receive({ticket})", check=False).stderr
        )

        assert owner.get("len(ipcrc.holders())") == 1
        holder.kill()
        eventually(lambda: owner.get("len(ipcrc.holders())") == 0)
        for container in owner, third:
            container.process.communicate()
        assert list(folder.iterdir()) == []
    finally:
        for container in containers:
            if container.process.returncode is None:
                container.kill()


def test_a_publication_is_found_through_the_folder_and_leaves_no_file(folder, tmp_path):
    containers = [Container(folder, tmp_path / name, []) for name in ("a", "b", "c")]
    trainer, engine, restarted = containers
    try:
        assert trainer.get("(p := ipcrc.publish('policy', filled(7, 'cpu'))).version") == 0
        assert engine.get("holds((p := ipcrc.attach('policy')).tensors, 7)")
        assert engine.get("ipcrc.sleep(device='cpu')") > 0
        trainer.kill()
        assert restarted.get("holds((p := ipcrc.attach('policy')).tensors, 7)")
        assert (
            "FileExistsError"
            in run_python(
                "import torch_ipcrc; torch_ipcrc.publish('policy', [])",
                False,
                TORCH_IPCRC_DIR=folder,
            ).stderr
        )
        for container in engine, restarted:
            container.process.communicate()
        assert list(folder.iterdir()) == []
    finally:
        for container in containers:
            if container.process.returncode is None:
                container.kill()


def test_a_child_that_skips_the_exit_handlers_leaves_no_file(folder):
    run_python(
        """
        from peers import *
        def child():
            ipcrc.share(filled(7, "cpu")).revoke()
            assert len(os.listdir(os.environ["TORCH_IPCRC_DIR"])) == 1
        worker = torch.multiprocessing.get_context("fork").Process(target=child)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        """,
        TORCH_IPCRC_DIR=folder,
    )
    assert list(folder.iterdir()) == []


def test_a_folder_that_takes_no_socket_is_explained():
    done = run_python(
        "from peers import *; ipcrc.share(torch.ones(1))", False, TORCH_IPCRC_DIR="/proc"
    )
    assert "can't listen in /proc" in done.stderr and "Set TORCH_IPCRC_DIR" in done.stderr
