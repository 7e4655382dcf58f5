"""Peers that form a process group, and run source text all at once."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, as_completed

JOIN = """
    import pytest, warnings
    import torch.distributed as dist
    # NCCL lets two ranks share a GPU only if it takes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, init_method=f"file://{path}", rank=rank, world_size=size)
    after, before = (rank + 1) % size, (rank - 1) % size

    def numbers(value, count=8):
        return ipcrc.empty(count, device=device).fill_(value)

    @contextlib.contextmanager
    def raises(kind, text):
        with pytest.raises(Exception) as raised:
            yield
        assert raised.type is kind and text in str(raised.value), repr(raised.value)
    """


class Ranks:
    def __init__(self, spawn, folder, device, size, before=""):
        self.peers = [spawn() for _ in range(size)]
        backend = "nccl" if device == "cuda" else "gloo"
        common = {"backend": backend, "device": device, "size": size, "path": folder / "store"}
        for rank, peer in enumerate(self.peers):
            peer.run(f"import contextlib; {before}", rank=rank, **common)
        self.run(JOIN)

    def __getitem__(self, rank):
        return self.peers[rank]

    def each(self, call):
        """Raises the first failure without waiting, since the other ranks may wait for ever."""
        threads = ThreadPoolExecutor(len(self.peers))
        with contextlib.ExitStack() as stack:
            stack.callback(threads.shutdown, wait=False)
            futures = [threads.submit(call, peer) for peer in self.peers]
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]

    def run(self, source):
        self.each(lambda peer: peer.run(source))

    def get(self, expression):
        return self.each(lambda peer: peer.get(expression))
