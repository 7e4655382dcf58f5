"""``python -m torch_ipcrc``.

The doctor and the help must work where the compile fails, so a command imports what it needs.
"""

import argparse
import importlib
import io
import sys
from typing import NoReturn


def seconds(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torch_ipcrc")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: str, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(function=function)
        return command

    add("demo", "_demo.run", "hand a model's weights to two processes, and kill one")
    add("build", "_compile_now.run", "compile now, so that later imports need no compiler")
    add("doctor", "_doctor.run", "check this machine, and say what to fix")
    ps = add("ps", "_ps.run_ps", "list the processes that share, and who keeps what alive")
    ps.add_argument("--json", dest="as_json", action="store_true", help="print the same as JSON")
    revoke = add("revoke", "_ps.run_revoke", "give up a running process's unopened messages")
    revoke.add_argument("process", help="its PID or its id, as ps shows them")
    revoke.add_argument(
        "--older-than", type=seconds, default=0.0, metavar="SECONDS", help="keep younger messages"
    )
    keep = add("keep", "_keep.run", "keep a publication alive, with no GPU memory of its own")
    keep.add_argument("name", help="as it was given to publish()")
    keep.add_argument(
        "--timeout", type=seconds, default=30.0, metavar="SECONDS", help="wait so long for the name"
    )
    return parser


def main() -> NoReturn:
    # Names, paths and command lines may hold what the terminal's encoding does not.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = vars(_parser().parse_args())
    module, function = arguments.pop("function").split(".")
    sys.exit(getattr(importlib.import_module(f".{module}", __package__), function)(**arguments))
