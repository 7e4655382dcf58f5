"""A process's kernels run until its last child lets go of /dev/nvidia-uvm, and reuse must wait."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
from peers import MIB, eventually, filled, holds, overwrite_free_memory

import torch_ipcrc as ipcrc

needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "true"]).returncode != 0,
    reason="this system lets no ordinary user make namespaces",
)

CHILDREN = """
import ctypes, platform
libc = ctypes.PyDLL(None)

def fork():
    ready, say_ready = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(say_ready, b"!")
        time.sleep(100)
        os._exit(0)
    os.read(ready, 1)
    return pid

def clone():
    '''Runs no fork handler.'''
    number = {"x86_64": 56, "aarch64": 220}[platform.machine()]
    if (pid := libc.syscall(*map(ctypes.c_long, (number, signal.SIGCHLD, 0, 0, 0, 0)))) == 0:
        libc.sleep(100)
        libc._exit(0)
    return pid

def execute():
    return subprocess.Popen(["sleep", "100"]).pid

def in_child(function):
    answer, say = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(say, repr(function()).encode())
        finally:
            os._exit(0)
    os.close(say)
    os.waitpid(pid, 0)
    return eval(os.read(answer, 9999))
"""

# Plain files in a /dev of its own stand in for the driver's devices.
OWN_DEVICES = """
uid, gid, CLONE_NEWUSER, CLONE_NEWNS, MS_BIND = os.geteuid(), os.getegid(), 1 << 28, 1 << 17, 4096
assert libc.unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0
for name, text in ("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1"):
    Path("/proc/self", name).write_text(text)
null = os.open("/dev/null", os.O_PATH)
assert libc.mount(b"none", b"/dev", b"tmpfs", 0, None) == 0
for name in "null", "nvidia-uvm", "nvidiactl":
    Path("/dev", name).touch()
assert libc.mount(b"/proc/self/fd/%d" % null, b"/dev/null", None, MS_BIND, None) == 0
nvml = os.open("/dev/nvidiactl", os.O_RDWR)
cuda = os.open("/dev/nvidia-uvm", os.O_RDWR)
"""


@pytest.fixture
def children():
    pids = []
    yield pids
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def in_limbo(device="cpu"):
    return ipcrc.stats(device)["limbo_bytes"]


@needs_namespaces
def test_a_forked_child_gives_up_cudas_files_and_keeps_nvmls(spawn):
    parent = spawn()
    parent.run(CHILDREN + OWN_DEVICES)
    parent.run("paths = lambda: [os.readlink(f'/proc/self/fd/{fd}') for fd in (cuda, nvml)]")
    assert parent.get("in_child(paths)") == ["/dev/null", "/dev/nvidiactl"]
    assert parent.get("paths()") == ["/dev/nvidia-uvm", "/dev/nvidiactl"]


@needs_namespaces
def test_ordinary_children_of_a_killed_holder_delay_nothing(spawn, children):
    holder = spawn()
    holder.run(CHILDREN + OWN_DEVICES)
    children += holder.get("fork(), execute()")
    holder.run(t=filled(7, "cpu"))
    children += holder.get("fork(), execute()")
    holder.kill()
    assert in_limbo() == 0


@needs_namespaces
@pytest.mark.parametrize("cloned", ["before sharing", "while holding"])
def test_a_child_that_runs_no_handler_keeps_a_killed_holders_block(spawn, children, cloned):
    holder = spawn()
    holder.run(CHILDREN + OWN_DEVICES)
    if cloned == "before sharing":
        children.append(holder.get("clone()"))
    holder.run(t=filled(7, "cpu"))
    if cloned == "while holding":
        children.append(holder.get("clone()"))
    holder.kill()
    time.sleep(0.7)
    assert in_limbo() == 4 * MIB
    os.kill(children.pop(), signal.SIGKILL)
    eventually(lambda: in_limbo() == 0)


@needs_namespaces
def test_an_owner_sees_such_a_child_through_its_own_device(spawn, children):
    owner = spawn()
    owner.run(CHILDREN + OWN_DEVICES)
    owner.run("""
        ticket, (answer, say) = ipcrc.share(filled(7, "cpu")), os.pipe()
        if (holder := os.fork()) == 0:
            os.open("/dev/nvidia-uvm", os.O_RDWR)
            tensor = ipcrc.receive(ticket)
            os.write(say, b"%d" % clone())
            os._exit(0)
        os.waitpid(holder, 0)
        """)
    children.append(owner.get("int(os.read(answer, 99))"))
    assert owner.get("ipcrc.stats('cpu')['limbo_bytes']") == 4 * MIB
    os.kill(children.pop(), signal.SIGKILL)
    eventually(lambda: owner.get("ipcrc.stats('cpu')['limbo_bytes']") == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["fork", "clone"])
def test_a_killed_holder_with_a_child_never_writes_into_a_reused_block(spawn, children, start):
    holder = spawn()
    holder.run(CHILDREN + "filled(0, 'cuda'); busy(0.001); finish('cuda')")
    children.append(holder.get(f"{start}()"))
    holder.run("t.fill_(8); finish('cuda')", t=filled(7, "cuda", 64 * MIB))
    holder.run("for _ in range(100): busy(0.05); t.fill_(9)")
    holder.kill()
    if start == "clone":
        time.sleep(0.7)
        assert in_limbo("cuda") == 64 * MIB
        os.kill(children.pop(), signal.SIGKILL)
    eventually(lambda: in_limbo("cuda") == 0, within_s=2)
    junk = overwrite_free_memory("cuda", 64 * MIB)
    time.sleep(0.5)
    assert all(holds(one, -1) for one in junk)


@pytest.mark.gpu
def test_a_forked_child_still_has_pinned_tensors_and_nvml(spawn):
    parent = spawn()
    parent.run(CHILDREN)
    parent.run("""
        nvml, gpu, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
        assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu)) == 0
        use_cuda = lambda: int(torch.ones(3, device="cuda").sum())
        def use_nvml():
            return nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu)) or nvml.nvmlDeviceGetMemoryInfo(gpu, memory)
        """)
    assert parent.get("in_child(lambda: (use_nvml(), use_cuda()))") == (0, 3)
    parent.run("use_cuda(); pinned = torch.arange(4).pin_memory()")
    assert parent.get("in_child(lambda: (use_nvml(), pinned.tolist()))") == (0, [0, 1, 2, 3])
    assert torch.equal(parent.get("pinned.cuda().cpu()"), torch.arange(4))
