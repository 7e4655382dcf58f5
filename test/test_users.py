"""Who is served, where the credentials of a socket's peer are ambiguous or wrong."""

import os
import subprocess

import pytest
from peers import run_python

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

ASK = """
import ctypes
from peers import *
libc = ctypes.CDLL(None)

def become(uid, shown_as=None):
    os.setgid(uid), os.setuid(uid)
    if shown_as is None:
        return
    PR_SET_DUMPABLE, CLONE_NEWUSER = 4, 1 << 28
    libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
    assert libc.unshare(CLONE_NEWUSER) == 0
    if shown_as != "unmapped":
        Path("/proc/self/uid_map").write_text(f"{shown_as} {uid} 1")

def ask(owner_as, *askers):
    '''Prints what each asker gets for a ticket of the owner's.'''
    ticket, say = os.pipe()
    if (owner := os.fork()) == 0:
        become(*owner_as)
        os.write(say, bytes(ipcrc.share(filled(7, "cpu", 4), readers=9)))
        time.sleep(100)
        os._exit(0)
    os.close(say)
    ticket = os.read(ticket, 9999)
    for asker_as in askers:
        if os.fork() == 0:
            become(*asker_as)
            try:
                print(ipcrc.receive(ticket).tolist(), flush=True)
            except ipcrc.IpcError as error:
                print(str(error).replace(str(owner), "N", 1), flush=True)
            os._exit(0)
        os.wait()
    os.kill(owner, signal.SIGKILL)
    os.wait()
"""

UNMAPPED = (
    "process N belongs to another user. Its user namespace shows this one as 65534, like every "
    "user that it does not map. Run both as one user, or map this one there and name it in "
    "TORCH_IPCRC_ALLOW_UIDS."
)


def test_an_owner_that_is_65534_in_a_namespace_serves_only_its_real_user():
    trial = "setpriv --reuid=1234 --regid=1234 --clear-groups unshare --user true"
    if subprocess.run(trial, shell=True).returncode != 0:
        pytest.skip("this system lets no ordinary user make namespaces")
    source = """
for shown_as in 65534, "unmapped":
    ask([1234, shown_as], [1234], [1234, shown_as], [4321], [4321, shown_as], [0])
"""
    # To name that id would be to name everybody.
    printed = run_python(ASK + source, TORCH_IPCRC_ALLOW_UIDS=65534).stdout
    assert printed.splitlines() == ["[7]", "[7]", UNMAPPED, UNMAPPED, UNMAPPED] * 2


def test_users_are_told_apart_where_a_socket_names_the_asker(tmp_path):
    """As on older gVisor."""
    library = tmp_path / "own_credentials.so"
    source = """
        #include <sys/socket.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        extern "C" int getsockopt(int fd, int level, int name, void* to, socklen_t* size) noexcept {
          if (level != SOL_SOCKET || name != SO_PEERCRED)
            return syscall(SYS_getsockopt, fd, level, name, to, size);
          *static_cast<ucred*>(to) = {getpid(), geteuid(), getegid()};
          return 0;
        }
        """
    compile_it = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(compile_it, input=source, text=True, check=True)
    asked = ASK + "ask([0], [0], [12], [4321])"
    assert run_python(asked, LD_PRELOAD=library, TORCH_IPCRC_ALLOW_UIDS=12).stdout.splitlines() == [
        "[7]",
        "[7]",
        "process N belongs to another user. To let this one in, start it with "
        "TORCH_IPCRC_ALLOW_UIDS=4321.",
    ]
