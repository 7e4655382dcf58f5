"""Draws the README's chart: how many times better than its baseline each headline figure is."""

from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure as Canvas

from .report import Figure

# The label of each figure that the chart shows, by the figure's name.
HEADLINES = {
    "ns to allocate and free, 1 thread(s)": "Allocate and free, one thread",
    "ns to allocate and free, 8 thread(s)": "Allocate and free, eight threads",
    "training: seconds": "Training with varying lengths",
    "us to hand over 4 KiB, 500 held": "Hand over a small tensor, 500 held",
    "us to hand over 4 KiB, 20,000 held": "Hand over a small tensor, 20,000 held",
    "us for each of 1,000 in a ticket": "Hand over 1,000 tensors in a ticket",
    "ms to hand over an 8B model, first": "Hand over an 8B model, first time",
    "ms to hand over an 8B model, later": "Hand over an 8B model, again",
    "s for a first sleep": "First sleep (torch_memory_saver)",
    "s for a sleep with nothing changed, beside the saver": "Sleep, frozen weights (the same)",
    "first pinning, GiB/s": "Pin new host memory",
    "peak MiB, 8 threads, 1 x 32 streams": "cuBLAS workspaces (peak memory)",
    "us for a round trip of 4 KiB": "Window round trip (NCCL on sockets)",
    "s for a range write": "KVTensor range write (flat file)",
    "s for a range read, again": "KVTensor range read (flat file)",
}


def draw(figures: Iterable[Figure], machine: str, path: Path) -> None:
    latest = {figure.name: figure for figure in figures if figure.ratio}
    gains = {
        label: latest[name].ratio ** (1 if latest[name].higher_is_better else -1)
        for name, label in HEADLINES.items()
        if name in latest
    }
    if not gains:
        raise SystemExit("None of these figures is in the chart. Run more of the benchmarks.")
    canvas = Canvas(figsize=(8, 1.2 + 0.3 * len(gains)), layout="constrained")
    axes = canvas.subplots()
    colours = ["#2b6cb0" if gain >= 1 else "#a0aec0" for gain in gains.values()]
    axes.barh(list(gains), [gain - 1 for gain in gains.values()], left=1, color=colours)
    for row, gain in enumerate(gains.values()):
        axes.annotate(f" {gain:.{2 if gain < 2 else 1}f}x", (max(gain, 1), row), va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(min(0.5, 0.9 * min(gains.values())), 1.8 * max(1, *gains.values()))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel(machine)
    canvas.suptitle("Times better than stock PyTorch at its best, or the baseline named")
    # So that the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torch_ipcrc"}):
        canvas.savefig(path, metadata={"Date": None})
