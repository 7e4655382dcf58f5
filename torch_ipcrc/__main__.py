"""``python -m torch_ipcrc``."""

import argparse

from . import _demo, _ps


def seconds(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_ipcrc")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="hand a model's weights to two processes, and kill one")
    demo.set_defaults(run=lambda _: _demo.run())

    ps = commands.add_parser("ps", help="list the processes that share, and who keeps what alive")
    ps.add_argument("--json", action="store_true", help="print the same as JSON")
    ps.set_defaults(run=lambda given: _ps.run_ps(given.json))

    revoke = commands.add_parser("revoke", help="give up a running process's unopened messages")
    revoke.add_argument("process", help="its PID or its id, as ps shows them")
    revoke.add_argument(
        "--older-than", type=seconds, default=0.0, metavar="SECONDS", help="spare younger messages"
    )
    revoke.set_defaults(run=lambda given: _ps.run_revoke(given.process, given.older_than))

    given = parser.parse_args()
    given.run(given)


if __name__ == "__main__":
    main()
