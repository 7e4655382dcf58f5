"""A model of NCCL's windows, with threads for ranks. Where NCCL would hang or corrupt, it raises."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist

from torch_ipcrc._window._meeting import Meeting
from torch_ipcrc._window._registry import Registry, Request

EXTENT = 2**16


class Rank:
    """One rank's heap, and its end of a communicator."""

    def __init__(self, job, index):
        self.job, self.index = job, index
        group = SimpleNamespace(
            rank=lambda: index, size=lambda: 2, get_group_store=lambda: job.store
        )
        self.meeting, self.registry = Meeting(group), Registry(self)
        self.memory = bytearray(9 * EXTENT)
        address = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
        self.padding = -address % EXTENT
        self.base = address + self.padding
        self.windows, self.calls, self.busy, self.error = {}, 0, False, None

    def tensor(self, extent, offset=0, size=4096):
        start = self.padding + extent * EXTENT + offset
        return torch.frombuffer(self.memory, dtype=torch.uint8, count=size, offset=start)

    def add(self, tensor, symmetric=True, in_graphs=None):
        first = tensor.data_ptr() // EXTENT * EXTENT
        extents = [(at, EXTENT) for at in range(first, tensor.data_ptr() + tensor.nbytes, EXTENT)]
        with self.meeting.attempt():
            return self.registry.add(Request(tensor, extents, symmetric, in_graphs), self.meeting)

    def version(self):
        return self.job.version

    def address(self):
        return 1

    def blocks(self):
        return True

    def fence(self):
        return lambda: not self.busy

    def register(self, start, size, symmetric, watch):
        self.calls += 1
        if self.error:
            return 0, self.error
        while any(rank.error for rank in self.job.ranks):
            watch()
            threading.Event().wait(0.005)
        extent = start // EXTENT
        known = [one.memory for one in self.windows.values() if one.start // EXTENT == extent]
        if known and self.version() < (2, 30):
            memory = known[0]
        else:
            taken = {one.memory.place for one in self.windows.values()}
            memory = SimpleNamespace(call=self.calls, place=min(set(range(99)) - taken))
        exchanged = self.job.exchange(self.index, (memory.call, symmetric))
        assert exchanged[0] == exchanged[1], "a rank skipped the all-gather, or has other flags"
        places = self.job.exchange(self.index, memory.place)
        assert not symmetric or places[0] == places[1], "the multicast offsets differ"
        self.windows[self.calls] = SimpleNamespace(start=start, symmetric=symmetric, memory=memory)
        return self.calls, None

    def deregister(self, handle):
        start = self.windows.pop(handle).start
        newer = [n for n, one in self.windows.items() if one.start == start and n > handle]
        self.job.faults += ["the wrong window was unlisted"] * bool(newer)
        self.job.faults += ["a window ended under a running kernel"] * self.busy


class Job:
    def __init__(self, version):
        self.version, self.store, self.faults = version, dist.HashStore(), []
        self._barrier, self._values = threading.Barrier(2, timeout=20), [None, None]
        self.ranks = [Rank(self, index) for index in range(2)]

    def exchange(self, index, value):
        self._values[index] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values

    def tensors(self, *place, **options):
        return [rank.tensor(*place, **options) for rank in self.ranks]

    def add(self, tensors, **options):
        with ThreadPoolExecutor(2) as threads:
            calls = [
                threads.submit(rank.add, tensor, **options)
                for rank, tensor in zip(self.ranks, tensors, strict=True)
            ]
        return [call.result() for call in calls]

    def window_counts(self):
        return [len(rank.windows) for rank in self.ranks]
