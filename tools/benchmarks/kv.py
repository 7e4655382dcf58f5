"""Compares KVTensor with one flat file that is read and written by pread and pwrite.

Rows have 512 bytes. The two sides of a ratio take turns for several rounds, so that a slow spell of
the machine hits both alike, and each time is the median of its rounds. Files are read from the page
cache, but for the cold figures, which need a folder on a disk. Choose the cores with taskset.
"""

import argparse
import contextlib
import ctypes
import functools
import os
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from torch_ipcrc.kv import KVTensor

from .process_memory import anonymous
from .report import report

WIDTH, ROW_BYTES = 128, 512
ROWS_PER_MIB = 2**20 // ROW_BYTES


# One type for every length, since ctypes is slow to make types.
Memory = ctypes.c_char * sys.maxsize


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview(Memory.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes]


class FlatFile:
    """The baseline. It has no lock and no transaction, so a kill can tear its rows."""

    def __init__(self, path: str, shape: tuple[int, int]) -> None:
        os.makedirs(path, exist_ok=True)
        self.descriptor = os.open(f"{path}/rows", os.O_RDWR | os.O_CREAT)
        os.ftruncate(self.descriptor, shape[0] * ROW_BYTES)

    def set_range(self, dim: int, start: int, length: int, values: torch.Tensor) -> None:
        written = os.pwrite(self.descriptor, bytes_of(values), start * ROW_BYTES)
        assert written == values.nbytes

    def narrow(self, dim: int, start: int, length: int) -> torch.Tensor:
        out = torch.empty(length, WIDTH)
        os.preadv(self.descriptor, [bytes_of(out)], start * ROW_BYTES)
        return out

    def set_weights_and_ids(self, values: torch.Tensor, ids: torch.Tensor) -> None:
        data, descriptor = bytes_of(values), self.descriptor
        for at, row in zip(range(0, len(data), ROW_BYTES), ids.tolist(), strict=True):
            os.pwrite(descriptor, data[at : at + ROW_BYTES], row * ROW_BYTES)

    def get_weights_by_ids(self, ids: torch.Tensor) -> torch.Tensor:
        out = torch.empty(len(ids), WIDTH)
        data, descriptor = bytes_of(out), self.descriptor
        for at, row in zip(range(0, len(data), ROW_BYTES), ids.tolist(), strict=True):
            data[at : at + ROW_BYTES] = os.pread(descriptor, ROW_BYTES, row * ROW_BYTES)
        return out

    def flush(self) -> None:
        os.fsync(self.descriptor)

    def close(self) -> None:
        os.close(self.descriptor)


Table = KVTensor | FlatFile


@contextlib.contextmanager
def new_table(kind: type[Table], folder: str, rows: int) -> Iterator[Table]:
    # A virtual machine hands memory that has lain free back to its host, and the first to write to
    # it again is several times slower. So both sides get memory that was in use a moment ago.
    with tempfile.TemporaryFile(dir=folder) as scratch:
        scratch.writelines([bytes(2**23)] * (rows * ROW_BYTES * 3 // 2 // 2**23))
    path = tempfile.mkdtemp(dir=folder)
    table = kind(f"{path}/table", (rows, WIDTH))
    try:
        yield table
    finally:
        # The files are deleted first, so that closing has nothing to flush.
        shutil.rmtree(path)
        table.close()


def seconds(work: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def load(table: Table, rows: int, values: torch.Tensor, threads: int = 1) -> None:
    def write(start: int) -> None:
        length = min(len(values), rows - start)
        table.set_range(0, start, length, values[:length])

    starts = range(0, rows, len(values))
    if threads == 1:
        for start in starts:
            write(start)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write, starts))


def read(table: Table, rows: int, step: int) -> None:
    for start in range(0, rows, step):
        table.narrow(0, start, min(step, rows - start))


def measure(kind: type[Table], folder: str, rows: int, values: torch.Tensor) -> dict[str, float]:
    ids = torch.randint(rows, (2**16,), generator=torch.Generator().manual_seed(0))

    def gather(batch: int) -> None:
        for some in ids.split(batch):
            table.get_weights_by_ids(some)

    with new_table(kind, folder, rows) as table:
        times = {"range write": seconds(load, table, rows, values)}
        times["range write and flush"] = times["range write"] + seconds(table.flush)
        times["range read, first"] = seconds(read, table, rows, len(values))
        times["range read, again"] = seconds(read, table, rows, len(values))
        times["gather, 65,536 ids a call"] = seconds(gather, 2**16)
        times["gather, 1,024 ids a call"] = seconds(gather, 2**10)
        assert torch.equal(table.get_weights_by_ids(ids), values[ids % len(values)])
        times["range overwrite"] = seconds(load, table, rows, values)
        some = ids[: min(2**11, len(values))]
        times["scatter, 2,048 ids"] = seconds(table.set_weights_and_ids, values[: len(some)], some)
    return times


def time_load(folder: str, rows: int, values: torch.Tensor, threads: int) -> float:
    with new_table(KVTensor, folder, rows) as table:
        return seconds(load, table, rows, values, threads)


def load_and_read(folder: str, rows: int, step: int, rounds: int) -> tuple[float, float]:
    """Runs in a new process. Returns the seconds, and the peak MiB of its own memory."""
    values, peaks, finished = torch.rand(step, WIDTH), [], threading.Event()

    def once() -> float:
        with new_table(KVTensor, folder, rows) as table:
            taken = seconds(load, table, rows, values) + seconds(read, table, rows, step)
            peaks.append(anonymous())
            return taken

    def watch() -> None:
        while not finished.wait(0.02):
            peaks.append(anonymous())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            once()
        finally:
            finished.set()
    return statistics.median(once() for _ in range(rounds)), max(peaks) / 2**20


def against_flat_file(options: argparse.Namespace, rows: int, values: torch.Tensor) -> None:
    rounds = [
        [measure(kind, options.folder, rows, values) for kind in (KVTensor, FlatFile)]
        for _ in range(options.rounds)
    ]
    targets = {"range write": 1, "range overwrite": 1.5, "range read": 1.2, "gather": 0.5}
    for name in rounds[0][0]:
        ours, flat = (statistics.median(times[side][name] for times in rounds) for side in (0, 1))
        target = next((bound for words, bound in targets.items() if name.startswith(words)), None)
        report(f"s for a {name}", ours, {"flat file": flat}, target)


def with_threads(options: argparse.Namespace, rows: int, values: torch.Tensor) -> None:
    rounds = [
        [time_load(options.folder, rows, values, threads) for threads in (32, 1)]
        for _ in range(options.rounds)
    ]
    many, one = map(statistics.median, zip(*rounds, strict=True))
    has_16_cores = len(os.sched_getaffinity(0)) >= 16
    report("s for 32 threads to load it", many, {"one thread": one}, 0.5 if has_16_cores else 1.05)

    with new_table(KVTensor, options.folder, rows) as table:
        load(table, rows, values)
        read(table, rows, len(values))
        rounds = [
            [gathers_per_second(table, rows, threads) for threads in (8, 1)]
            for _ in range(options.rounds)
        ]
    many, one = map(statistics.median, zip(*rounds, strict=True))
    name, target = "gathers of 1,024 ids a second, 8 threads", 5 if has_16_cores else None
    report(name, many, {"one thread": one}, target, higher_is_better=True)


def gathers_per_second(table: Table, rows: int, threads: int) -> float:
    def gather(batches: tuple[torch.Tensor, ...]) -> None:
        for ids in batches:
            table.get_weights_by_ids(ids)

    work = [torch.randint(rows, (512, 1024)).unbind() for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return 512 * threads / seconds(lambda: list(pool.map(gather, work)))


def bytes_read() -> int:
    return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


@contextlib.contextmanager
def opened_cold(kind: type[Table], path: str, rows: int) -> Iterator[Table]:
    for name in os.listdir(path):
        with open(f"{path}/{name}") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with contextlib.closing(kind(path, (rows, WIDTH))) as table:
        yield table


def when_cold(options: argparse.Namespace, rows: int, values: torch.Tensor) -> None:
    def once(kind: type[Table], path: str) -> tuple[float, float, float]:
        ids = torch.randint(rows, (2000,))
        with opened_cold(kind, path, rows) as table:
            before = bytes_read()
            gather = seconds(table.get_weights_by_ids, ids)
            kib = (bytes_read() - before) / len(ids) / 1024
        with opened_cold(kind, path, rows) as table:
            return kib, gather, seconds(read, table, rows, len(values))

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        sides = [(KVTensor, f"{folder}/ours"), (FlatFile, f"{folder}/flat")]
        for kind, path in sides:
            with contextlib.closing(kind(path, (rows, WIDTH))) as table:
                load(table, rows, values)
        rounds = [[once(*side) for side in sides] for _ in range(options.rounds)]
    ours, flat = (
        [statistics.median(one[side][n] for one in rounds) for n in range(3)] for side in (0, 1)
    )
    if not flat[0]:
        print(f"No cold figures, since {options.folder} is not on a disk. Give another --folder.")
        return
    report("KiB read for each row of a cold gather", ours[0], {"flat file": flat[0]}, limit=16)
    report("s for a cold gather of 2,000 ids", ours[1], {"flat file": flat[1]}, 0.5)
    report("s for a cold range read", ours[2], {"flat file": flat[2]})


def checkpoint_scattered_rows(options: argparse.Namespace, *_: object) -> None:
    import torch.distributed.checkpoint as dcp

    values, times = torch.rand(2000, 32), []
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        KVTensor(f"{folder}/table", (10**9, 32)) as table,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "torch.distributed is")
        table[torch.randint(len(table), (len(values),))] = values
        for n in range(options.rounds):
            save = functools.partial(dcp.save, checkpoint_id=f"{folder}/{n}")
            times.append(seconds(save, {"table": table}))
        size = sum(path.stat().st_size for path in Path(folder, "0").iterdir())
    name = "a checkpoint of 2,000 scattered rows"
    report(f"MiB for {name}", size / 2**20, {"the rows": values.nbytes / 2**20})
    report(f"s for {name}", statistics.median(times), {})


def with_size(options: argparse.Namespace, rows: int, values: torch.Tensor) -> None:
    results = []
    for size in rows // 4 * 10, rows // 4:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            job = process.submit(load_and_read, options.folder, size, len(values), options.rounds)
            results.append(job.result())
    (large_s, large_mib), (small_s, small_mib) = results
    large = f"{options.mib // 4 * 10} MiB"
    report(f"s to load and read {large}", large_s, {"a tenth of it": small_s}, 12)
    report(f"peak MiB of own memory for {large}", large_mib, {"a tenth of it": small_mib}, 1)


def main() -> None:
    parts = {
        "flat": against_flat_file,
        "threads": with_threads,
        "cold": when_cold,
        "checkpoint": checkpoint_scattered_rows,
        "size": with_size,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="where the files go")
    parser.add_argument("--mib", type=int, default=1024, help="the size of the table")
    parser.add_argument("--call-mib", type=int, default=8, help="the size of a range")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    print(f"{options.mib} MiB in ranges of {options.call_mib} MiB, on {cores} cores")
    values = torch.rand(options.call_mib * ROWS_PER_MIB, WIDTH)
    for name in options.only:
        parts[name](options, options.mib * ROWS_PER_MIB, values)


if __name__ == "__main__":
    main()
