"""How the ranks of a group exchange a few bytes: through its store.

A collective would not do. On NCCL it is a kernel, which a capture would record instead of running.
"""

import contextlib
import json
import os
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._errors import IpcError, PeerGoneError, PeerTimeoutError
from .._sharing import wait_until
from . import _interruptible

# The types of error that are raised on every rank when one rank meets them.
_ERRORS = [PeerGoneError, PeerTimeoutError, IpcError, TypeError, ValueError, RuntimeError]
# Seconds that a rank may stay in a collective call that another has left.
LAG = 10.0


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
        store = group.get_group_store()
        self._store: Any = dist.PrefixStore("torch_ipcrc", store)  # type: ignore[attr-defined]
        self._identity = _identity(os.getpid())
        self._attempt = self._round = 0
        self._own_keys: list[str] = []
        _interruptible.run(lambda: self._store.set(f"who/{self.rank}", json.dumps(self._identity)))

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Encloses the rounds of one registration.

        An error or a Ctrl-C is posted as this rank's value for the next round, so the other ranks
        raise there. Each attempt has its own keys, so the next one starts with all ranks in step.
        """
        self._attempt, self._round = self._attempt + 1, 0
        try:
            yield
        except BaseException as error:
            kinds = (index for index, kind in enumerate(_ERRORS) if isinstance(error, kind))
            text = json.dumps({"error": str(error) or repr(error), "kind": next(kinds, -1)})
            key = self._next_round()[self.rank]
            told = _interruptible.start(lambda: self._store.set(key, text))
            wait([told], LAG if isinstance(error, Exception) else LAG / 10)
            raise

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. Raises if another rank has failed instead."""
        text, given_up = json.dumps({"value": value}), threading.Event()
        keys = self._next_round()
        outdated = self._own_keys[:-1]

        def exchange() -> list[Any]:
            self._store.set(keys[self.rank], text)
            self._await(keys, given_up)
            answers = [json.loads(answer) for answer in self._store.multi_get(keys)]
            # Whoever has come to this round has read the earlier ones.
            for key in outdated:
                self._store.delete_key(key)
            return answers

        try:
            answers = _interruptible.run(exchange)
        except dist.DistError as error:
            raise PeerGoneError(
                "the group's store does not answer, so the rank that runs it has probably ended. "
                "Make a new group and window without it."
            ) from error
        finally:
            given_up.set()
        del self._own_keys[:-1]
        for rank, answer in enumerate(answers):
            if "error" in answer:
                raise _ERRORS[answer["kind"]](f"rank {rank} could not register: {answer['error']}")
        return [answer["value"] for answer in answers]

    def watch(self) -> _interruptible.Watch:
        """For a collective call before the next round: raises once that call can't finish."""
        began = looked = time.monotonic()
        left: dict[int, float] = {}

        def look(now: float) -> None:
            for rank, key in enumerate(self._keys(self._round + 1)):
                if self._store.check([key]):
                    if now - left.setdefault(rank, now) >= LAG:
                        raise IpcError(
                            f"NCCL failed on rank {rank}, and still waits for it here. Run with "
                            "NCCL_DEBUG=WARN for the cause, and make a new group."
                        )
                elif self._has_ended(rank):
                    raise PeerGoneError(
                        f"rank {rank} ended while NCCL registered the buffer. Make a new group "
                        "and window without it."
                    )
            if now - began >= self._store.timeout.total_seconds():
                raise PeerTimeoutError(
                    "NCCL did not register the buffer within the store's timeout. Run with "
                    "NCCL_DEBUG=WARN for the cause, and make a new group."
                )

        def look_now_and_then() -> None:
            nonlocal looked
            if time.monotonic() - looked >= LAG / 10:
                looked = time.monotonic()
                _interruptible.run(lambda: look(looked))

        return look_now_and_then

    def _keys(self, number: int) -> list[str]:
        return [f"{self._attempt}/{number}/{rank}" for rank in range(self.size)]

    def _next_round(self) -> list[str]:
        self._round += 1
        keys = self._keys(self._round)
        self._own_keys.append(keys[self.rank])
        return keys

    def _await(self, keys: list[str], given_up: threading.Event) -> None:
        missing = list(range(self.size))

        def all_came() -> bool:
            if given_up.is_set():
                raise InterruptedError
            while missing:
                # Before the check of its key, since a rank may answer and then end at once.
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
        """False unless that rank is in this PID namespace, and has made a Window."""
        if self._identity is None or not self._store.check([f"who/{rank}"]):
            return False
        theirs = json.loads(self._store.get(f"who/{rank}"))
        return bool(theirs and theirs[0] == self._identity[0] and _identity(theirs[1]) != theirs)


_meetings: "weakref.WeakKeyDictionary[dist.ProcessGroup, Meeting]" = weakref.WeakKeyDictionary()


def meeting_of(group: dist.ProcessGroup) -> Meeting:
    if group not in _meetings:
        _meetings[group] = Meeting(group)
    return _meetings[group]
