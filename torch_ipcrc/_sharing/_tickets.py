"""Tickets: sending a whole structure of tensors as one message, by any means."""

import math
import numbers
import operator
import time
from collections.abc import Callable
from typing import Any

from .. import _native
from .._errors import PeerTimeoutError

# Seconds that a call waits for a peer's answer, unless it takes a timeout of its own.
PEER_TIMEOUT = 30.0


class Ticket:
    """What ``share`` returns and ``receive`` takes. It pickles, and ``bytes(ticket)`` will do too.

    It is only bytes: keeping or losing it changes nothing for the memory.
    """

    __module__ = "torch_ipcrc"
    __slots__ = ("_data",)

    def __init__(self, data: bytes) -> None:
        self._data = _ticket_bytes(data)

    def __bytes__(self) -> bytes:
        return self._data

    def __reduce__(self) -> tuple[type["Ticket"], tuple[bytes]]:
        return Ticket, (self._data,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket) and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __repr__(self) -> str:
        return f"<Ticket of {len(self._data)} bytes>"

    def revoke(self) -> None:
        """Gives up the reads that have not been made. Tensors that are open stay valid."""
        deliveries, _ = _native.deliveries_in(self._data)
        for delivery in deliveries:
            _native.revoke(delivery, PEER_TIMEOUT)

    def wait_released(self, timeout: float | None = None) -> bool:
        """Waits until every read is made or given up, and no receiver holds any of the tensors.

        Returns False if ``timeout`` seconds pass first. After True, the tensors of a strict ticket
        can be overwritten: it also waits for the messages in which other holders have sent them on.
        Any other can still be opened while they live, and a late reader would get the new contents.
        """
        limit = as_limit(timeout)
        # The owner gets a moment to answer, even if the caller only wants to look.
        patience = min(max(limit, 0.1), PEER_TIMEOUT)
        deliveries, strict = _native.deliveries_in(self._data)
        # The first goes first. Once that has no reads, every reader of a strict ticket holds all.
        waiting = deliveries[::-1]

        def released() -> bool:
            try:
                while waiting and _native.is_released(waiting[-1], strict, patience):
                    waiting.pop()
            except PeerTimeoutError:
                if timeout is None:
                    raise
            return not waiting

        return wait_until(released, limit)


def share(obj: Any, readers: int = 1, ttl: float | None = None, strict: bool = False) -> Ticket:
    """Returns a ticket for a tensor, or for dicts, lists and tuples of them. It copies no GPU data.

    The memory stays alive until ``readers`` calls of ``receive`` have been made and their tensors
    dropped. After ``ttl`` seconds, reads that have not been made are given up. With ``strict``, a
    ``receive`` that finds no read left raises ``StaleMessageError``.

    A CPU tensor that is not in shareable memory moves there, as with ``share_memory_()``. It then
    no longer shares its old memory with anybody, so one from ``from_file(shared=True)`` is refused.
    """
    return Ticket(send(obj, readers, ttl, strict=bool(strict)))


def receive(ticket_or_bytes: Ticket | bytes, timeout: float | None = PEER_TIMEOUT) -> Any:
    """Returns what was shared, on the same memory, and spends one of the ticket's reads.

    The current stream waits for whatever the sender had queued. The call itself waits only for the
    owner to hand over memory that is not mapped yet, for at most ``timeout`` seconds.
    """
    return _native.receive(_ticket_bytes(ticket_or_bytes), as_limit(timeout), None)


def revoke_unopened(older_than: float = 0) -> int:
    """Gives up unopened messages that are at least this many seconds old, and says how many.

    Those are the messages sent from here, by stock calls too, and all for blocks owned here. A
    ticket counts once for each of its storages.
    """
    return _native.revoke_older_than(_seconds("older_than", older_than))


def drain(timeout: float | None = None) -> bool:
    """Waits until every message sent from here is opened or given up. False if time runs out."""
    return wait_until(lambda: _native.unopened() == 0, as_limit(timeout))


def send(
    obj: Any, readers: int, ttl: float | None, least_size: int = 0, strict: bool = False
) -> bytes:
    if isinstance(readers, bool) or not isinstance(readers, numbers.Integral):
        raise TypeError(f"readers must be an int, and is {readers!r}.")
    if not 1 <= readers < 2**32:
        raise ValueError(f"readers must be from 1 to 2**32 - 1, and is {readers}.")
    ttl = None if ttl is None else _seconds("ttl", ttl)
    return _native.share(obj, operator.index(readers), ttl, least_size, strict)


def receive_as(data: bytes, timeout: float, finish: Callable[[Any], Any]) -> Any:
    """Returns ``finish`` of what was shared. If that raises, no read is spent."""
    return _native.receive(data, as_limit(timeout), finish)


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited >= timeout:
            return False
        time.sleep(min(max(waited / 16, 1e-4), 0.01, timeout - waited))
    return True


def _ticket_bytes(ticket: object) -> bytes:
    if not isinstance(ticket, (Ticket, bytes, bytearray, memoryview)):
        raise TypeError(
            f"expected a Ticket from share(), or its bytes, and got {type(ticket).__name__}."
        )
    return bytes(ticket)


def _seconds(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, and is {value!r}.")
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, and is {value}.")
    return float(value)


def as_limit(timeout: float | None) -> float:
    return math.inf if timeout is None else _seconds("timeout", timeout)
