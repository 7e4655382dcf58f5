"""Real processes for tests, and tensors whose contents can be checked."""

import faulthandler
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import interpreters
import standin
import torch
import torch.multiprocessing
from libcuda import contexts, held, hold  # noqa: F401 (for the source text that peers run)

import torch_ipcrc as ipcrc

MIB = 2**20
PATIENCE_S = 90
COMMAND_PATIENCE_S = 600
ROOT = Path(__file__).resolve().parent.parent

# OpenMP hangs in a forked child once its parent has used it.
torch.set_num_threads(1)

# The server imports torch once, so that a peer starts in milliseconds.
context = torch.multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch", "torch_ipcrc", *{"pytest"} & sys.modules.keys()])


def filled(value, device, nbytes=4 * MIB):
    """Uses torch.empty where that is our allocator, since ipcrc.empty() never spans extents."""
    ours = torch.device(device).type == "cuda" and ipcrc.is_installed()
    empty = torch.empty if ours else ipcrc.empty
    return empty(nbytes // 4, dtype=torch.int32, device=device).fill_(value)


def on_host(tensor):
    """A copy that needs no kernel: the stand-in can copy a dense range, and can't gather."""
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    dense = tensor.detach().as_strided([span if tensor.numel() else 0], [1])
    return dense.cpu().as_strided(shape, strides)


def holds(tensor, value):
    if standin.ACTIVE and tensor.is_cuda:
        tensor = on_host(tensor)
    return bool((tensor == value).all())


def overwrite_free_memory(device, nbytes=4 * MIB):
    """Takes every free block of this size, and writes -1 over it."""
    count = ipcrc.stats(device)["reserved_bytes"] // nbytes + 1
    junk = [filled(-1, device, nbytes) for _ in range(count)]
    finish(device)
    return junk


def finish(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)


def busy(seconds):
    """Occupies the current CUDA stream for about this long."""
    torch.cuda._sleep(int(seconds * 1.7e9))


def eventually(condition, within_s=20):
    deadline = time.monotonic() + within_s
    while not condition():
        assert time.monotonic() < deadline, f"still false after {within_s} s"
        time.sleep(0.002)


def _serve(pipe):
    faulthandler.register(signal.SIGUSR2)
    names = dict(globals())
    while True:
        try:
            mode, source, variables = pipe.recv()
            names.update(variables)
            del variables
            pipe.send((True, eval(compile(source, "<peer>", mode), names)))
        except EOFError:
            return
        except Exception as error:
            traceback.print_exc()
            pipe.send((False, error))


class Peer:
    """Runs source text. Variables go there, and results come back, through a stock Pipe."""

    def __init__(self):
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self.pid = self.process.pid

    def run(self, source="", **variables):
        self._ask("exec", textwrap.dedent(source), variables)

    def get(self, expression, **variables):
        return self._ask("eval", expression, variables)

    def _ask(self, *request):
        self._pipe.send(request)
        if not self._pipe.poll(PATIENCE_S):
            os.kill(self.pid, signal.SIGUSR2)
            self._pipe.poll(1)
            raise AssertionError("the peer did not answer, and has printed where it is")
        ok, result = self._pipe.recv()
        if ok:
            return result
        try:
            raise result
        finally:
            # Otherwise the traceback would keep the test's tensors alive through a cycle.
            del result

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        threads = Path(f"/proc/{self.pid}/task")
        eventually(lambda: all(") T " in (t / "stat").read_text() for t in threads.iterdir()))

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def exit(self):
        self._pipe.close()
        self.process.join(PATIENCE_S)
        assert self.process.exitcode == 0


def python_command(source):
    return [
        sys.executable,
        "-W",
        "ignore:Failed to initialize NumPy",
        "-c",
        textwrap.dedent(source),
    ]


def python_environment(**changes):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "test"), *sys.path])
    # Idle OpenMP threads spin, and would take the cores from other tests.
    usual = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    return {**os.environ, **usual, **{name: str(value) for name, value in changes.items()}}


def torchrun(ranks):
    """The arguments that make Python run torchrun, on the loopback interface only."""
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def run_command(command, check=True, cwd=None, **environment):
    changed = python_environment(**environment)
    done = subprocess.run(
        command, cwd=cwd, env=changed, capture_output=True, text=True, timeout=COMMAND_PATIENCE_S
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def run_python(source, check=True, **environment):
    """Runs source text as a program, for what happens once in a process: import, settings, exit.

    The interpreter is forked if the text and the variables leave `import torch` as it always is.
    """
    command = python_command(source)
    only_settings = all(map(interpreters.READ_LATER.fullmatch, environment))
    if not (only_settings and interpreters.begins_with_torch(command[-1])):
        return run_command(command, check, **environment)
    done = interpreters.run_in_fork(command, python_environment(**environment), COMMAND_PATIENCE_S)
    assert not check or done.returncode == 0, done.stderr
    return done
