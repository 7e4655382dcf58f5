"""How the ranks of a group exchange a few bytes: through its store.

A collective would not do. On NCCL it is a kernel, which a capture would record instead of running.
"""

import contextlib
import json
import os
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from .._errors import IpcError, PeerGoneError, PeerTimeoutError
from .._sharing import wait_until

# The errors that one rank can make all the others raise.
_ERRORS = [PeerGoneError, PeerTimeoutError, IpcError, TypeError, ValueError, RuntimeError]


def _identity(pid: int) -> list[Any] | None:
    """Tells a running process from every other, on any machine. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        place = [boot, os.readlink("/proc/self/ns/pid")]
    except OSError:
        return None
    return None if fields[0] in b"ZX" else [place, pid, int(fields[19])]


class Meeting:
    """Every rank must hold the same meetings in the same order, as with collectives."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._store: Any = PrefixStore("torch_ipcrc", group.get_group_store())
        self._identity = _identity(os.getpid())
        self._round = 0
        self._own_keys: list[str] = []
        self._store.set(f"who/{self.rank}", json.dumps(self._identity))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. Raises if another rank has called ``fail`` instead."""
        try:
            keys = self._announce({"value": value})
            self._await(keys)
            answers = [json.loads(text) for text in self._store.multi_get(keys)]
            # Whoever has come to this round has read the earlier ones.
            while len(self._own_keys) > 1:
                self._store.delete_key(self._own_keys.pop(0))
        except dist.DistError as error:
            raise PeerGoneError(
                "the group's store does not answer, so the rank that runs it has probably ended. "
                "Make a new group and window without it."
            ) from error
        for rank, answer in enumerate(answers):
            if "error" in answer:
                raise _ERRORS[answer["kind"]](f"rank {rank} could not register: {answer['error']}")
        return [answer["value"] for answer in answers]

    def fail(self, error: Exception) -> None:
        """Takes this rank's part in a round, without waiting."""
        kinds = (index for index, kind in enumerate(_ERRORS) if isinstance(error, kind))
        with contextlib.suppress(dist.DistError):
            self._announce({"error": str(error), "kind": next(kinds, -1)})

    def _announce(self, answer: dict[str, Any]) -> list[str]:
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        self._own_keys.append(keys[self.rank])
        self._store.set(keys[self.rank], json.dumps(answer))
        return keys

    def _await(self, keys: list[str]) -> None:
        missing = list(range(self.size))

        def all_came() -> bool:
            while missing:
                # Asked first, since a rank may answer and end at once.
                ended = self._has_ended(missing[-1])
                if not self._store.check([keys[missing[-1]]]):
                    if ended:
                        raise PeerGoneError(
                            f"rank {missing[-1]} ended before it registered its tensor. Make a "
                            "new group and window without it."
                        )
                    return False
                missing.pop()
            return True

        limit = self._store.timeout.total_seconds()
        if not wait_until(lambda: self._store.check(keys) or all_came(), limit):
            raise PeerTimeoutError(
                f"rank {missing[-1]} did not register a tensor within the store's timeout of "
                f"{limit:.0f} s. Call tensor_register() on every rank, in the same order."
            )

    def _has_ended(self, rank: int) -> bool:
        """Known only of a rank in this PID namespace that has made a Window."""
        if self._identity is None or not self._store.check([f"who/{rank}"]):
            return False
        theirs = json.loads(self._store.get(f"who/{rank}"))
        return bool(theirs and theirs[0] == self._identity[0] and _identity(theirs[1]) != theirs)


_meetings: "weakref.WeakKeyDictionary[dist.ProcessGroup, Meeting]" = weakref.WeakKeyDictionary()


def meeting_of(group: dist.ProcessGroup) -> Meeting:
    if group not in _meetings:
        _meetings[group] = Meeting(group)
    return _meetings[group]
