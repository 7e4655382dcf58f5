"""Runs source text as `python -c` does, in a fork of an interpreter that has imported only torch.

That saves the seconds of `import torch`. Unlike a peer, the fork imports torch_ipcrc by itself, so
it reads the settings anew, and it ends through the interpreter's own exit.
"""

import ast
import atexit
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

# Variables that `import torch` does not read, so that a fork can change them.
READ_LATER = re.compile(r"TORCH_IPCRC_(?!ENABLE$).*|PYTEST_CURRENT_TEST")
_idle_servers = []


def begins_with_torch(source):
    """Whether the text imports torch before it does anything that could affect that import."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return False
    for statement in statements:
        if isinstance(statement, ast.Import):
            modules = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            modules = [statement.module]
        else:
            return False
        for package in (module.partition(".")[0] for module in modules):
            if package not in {*sys.stdlib_module_names, "pytest"}:
                return package in {"torch", "torch_ipcrc", "peers", "kv_tables"}
    return False


def run_in_fork(command, environment, timeout):
    """Like `subprocess.run` with captured text. `command` ends in `-c` and the source."""
    fixed = {name: value for name, value in environment.items() if not READ_LATER.fullmatch(name)}
    server = _server_for([*command[:-1], "import interpreters; interpreters._serve()"], fixed)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [os.path.join(folder, name) for name in ("stdout", "stderr")]
        server.stdin.write(json.dumps([command[-1], environment, outputs]).encode() + b"\n")
        pid = int(server.stdout.readline())
        try:
            if not select.select([server.stdout], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(command, timeout)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            _stop(server)
            raise
        status = int(server.stdout.readline())
        _idle_servers.append(server)
        return subprocess.CompletedProcess(command, status, *(Path(o).read_text() for o in outputs))


def _server_for(command, environment):
    conditions = command, environment, os.getcwd()
    while _idle_servers:
        server = _idle_servers.pop()
        if server.conditions == conditions:
            return server
        _stop(server)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, env=environment, bufsize=0, **pipes)
    server.conditions = conditions
    atexit.register(_stop, server)
    return server


def _stop(server):
    with server:
        server.kill()


def _serve():
    """Answers each request with the fork's PID, and then with its exit status."""
    import torch  # noqa: F401

    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            return _become(*json.loads(line))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def _become(source, environment, outputs):
    for descriptor, path in enumerate([os.devnull, *outputs]):
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.environ.update(environment)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile(source, "<string>", "exec"), vars(main))
