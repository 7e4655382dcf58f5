"""``python -m torch_ipcrc``."""

import argparse

from . import _demo


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_ipcrc")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="hand a model's weights to two processes, and kill one")
    demo.set_defaults(run=_demo.run)
    parser.parse_args().run()


if __name__ == "__main__":
    main()
