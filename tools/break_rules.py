"""Breaks each ordering rule of docs/sharing.md in a copy of the sources, and expects tests to fail.

It takes some minutes, most of them compiling. test/test_chaos.py checks that the changes apply.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "build/broken"


class Fault(NamedTuple):
    file: str
    # Each is replaced once.
    changes: dict[str, str]
    # The test that must fail.
    test: str = "protocol_tests"


MARKED = "  const bool marked = is_marked(slot);\n"
FORWARDS = "  const bool forwarded = take_forwards();\n"
CANDIDATES = "  const size_t candidates_before = candidates_.size();\n"
FAULTS = {
    "open: check the generation before marking": Fault(
        "holder/account.cpp",
        {
            "    records->table.mark(hold.slot);\n": "",
            "  // Our mark keeps": "  if (is_new && records) records->table.mark(hold.slot);\n  //",
        },
    ),
    "open: spend before marking": Fault(
        "node.cpp",
        {"  Driver* home = nullptr;": "holder_.spend(messages, deadline); Driver* home{};"},
    ),
    "retire: ignore a veto": Fault(
        "wire/ledger.h",
        {
            "return word(slot).compare_exchange_strong(expected, open(generation + 1));": (
                "return word(slot).store(open(generation + 1)), expected != 0;"
            )
        },
    ),
    "retire: read the marks only before closing": Fault(
        "owner/owner.cpp", {MARKED: "  const bool marked = false;\n"}
    ),
    "retire: take the forwards before reading the marks": Fault(
        "owner/owner.cpp", {MARKED + "  take_forwards();\n": "  take_forwards();\n" + MARKED}
    ),
    "spend: take the forwards before the spends": Fault(
        "owner/owner.cpp", {FORWARDS: "", CANDIDATES: CANDIDATES + FORWARDS}
    ),
    "release: queue the slot before unmarking": Fault(
        "wire/ledger.h",
        {
            "    marks(slot).fetch_and(~bit(slot));\n": "",
            "dirty.store(1);": "dirty.store(1); marks(slot).fetch_and(~bit(slot));",
        },
    ),
    "death: forget the table unread": Fault(
        "owner/owner.cpp", {"  // Only now are their tables final.\n  read_tables();\n": ""}
    ),
    "death: do not look at limbo again": Fault(
        "owner/owner.cpp", {"unmarking and queuing a release.\n  make_all_candidates();": ""}
    ),
    "release: do not wait for the streams": Fault(
        "holder/holder.cpp",
        {"if (fences.passed()) return": "if (&hold.account != nullptr) return"},
        "core_tests",
    ),
    "chaos: ignore the marks": Fault(
        "owner/owner.cpp",
        {"return holder->table.marked(slot); });": "return !holder && slot; });"},
        "chaos",
    ),
    "chaos: drop a forward's credit": Fault(
        "owner/owner.cpp", {"|| forward.reads == 0": "|| true"}, "chaos"
    ),
}


def broken_text(fault: Fault) -> str:
    text = (ROOT / "csrc/ipc" / fault.file).read_text()
    for old, new in fault.changes.items():
        if text.count(old) != 1:
            raise ValueError(f"{fault.file} has {old!r} {text.count(old)} times. Update the fault.")
        text = text.replace(old, new)
    return text


def passes(test: str) -> bool:
    environment = {**os.environ, "PYTHONPATH": str(COPY), "TORCH_IPCRC_CXXFLAGS": "-O0 -w"}
    if test == "chaos":
        build = [sys.executable, "-c", "import torch_ipcrc"]
        run = [sys.executable, "test/chaos.py", "--operations=30000", "--kills=5", "--device=cpu"]
    else:
        build = ["cmake", "--build", "build", "--target", test, "--parallel", str(os.cpu_count())]
        run = [f"build/{test}", "--abort-after=1"]
    subprocess.run(build, cwd=COPY, env=environment, capture_output=True, check=True)
    return subprocess.run(run, cwd=COPY, env=environment, capture_output=True).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the faults with this in the name")
    word = parser.parse_args().word
    faults = {name: fault for name, fault in FAULTS.items() if word in name}
    for folder in "csrc", "test", "tools", "torch_ipcrc":
        shutil.rmtree(COPY / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, COPY / folder, copy_function=shutil.copy)
    shutil.copy(ROOT / "CMakeLists.txt", COPY)
    configure = ["cmake", "-S", COPY, "-B", COPY / "build", "-DCMAKE_CXX_FLAGS=-w"]
    subprocess.run(configure, capture_output=True, check=True)
    for test in sorted({fault.test for fault in faults.values()}):
        if not passes(test):
            raise SystemExit(f"{test} fails with no rule broken.")

    missed = 0
    for name, fault in faults.items():
        path = COPY / "csrc/ipc" / fault.file
        path.write_text(broken_text(fault))
        unnoticed = passes(fault.test)
        shutil.copy(ROOT / "csrc/ipc" / fault.file, path)
        print(f"{'MISSED' if unnoticed else 'caught'} by {fault.test}: {name}", flush=True)
        missed += unnoticed
    raise SystemExit(missed > 0)


if __name__ == "__main__":
    main()
