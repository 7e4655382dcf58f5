"""Tensors with a name and a version, for any process. See ``docs/publications.md``."""

import contextlib
import dataclasses
import hashlib
import math
import numbers
import os
import time
from typing import Any, NoReturn

import torch

from .. import _native
from .._errors import PeerGoneError, StaleMessageError
from .._settings import settings
from ._tickets import PEER_TIMEOUT, Ticket, as_limit, send

LONGEST_NAME = 255
# Seconds that a member gets to answer, even if the caller only wants to look.
_LEAST_PATIENCE = 2.0


class Publication:
    """A structure of tensors that is the same memory in every process that has it open.

    ``publish`` and ``attach`` return one. It is closed at the end of a ``with``, or when it is
    dropped.
    """

    __module__ = "torch_ipcrc"

    def __init__(self, name: str, native: "_native.Publication", tensors: Any) -> None:
        self.name = name
        self._native = native
        self._tensors = tensors

    @property
    def tensors(self) -> Any:
        """The structure. Use it inside ``reading()`` or ``writing()``, and only in place."""
        self._native.version()
        return self._tensors

    @property
    def version(self) -> int:
        """0 at first, and one more for each complete write."""
        return self._native.version()

    def reading(self, timeout: float | None = None) -> contextlib.AbstractContextManager[int]:
        """What the current streams queue inside sees one whole version, whose number it gives.

        It waits for a writer to leave, for at most ``timeout`` seconds, and never for the device.
        Raises ``IncompleteUpdateError`` if the last write was not completed.
        """
        return self._native.reading(as_limit(timeout))

    def writing(self, timeout: float | None = None) -> contextlib.AbstractContextManager[int]:
        """What the current streams queue inside starts after all earlier reads and writes.

        Leaving it without an exception makes the next version. It gives the present one.
        """
        return self._native.writing(as_limit(timeout))

    def wait_newer(self, version: int, timeout: float | None = None) -> bool:
        """Waits until a later version is written, on the device too. False if time runs out."""
        if isinstance(version, bool) or not isinstance(version, numbers.Integral):
            raise TypeError(f"version is an int, such as reading() gives, and this is {version!r}.")
        return self._native.wait_newer(max(-1, min(int(version), 2**62)), as_limit(timeout))

    def close(self) -> None:
        """Lets go of it. Tensors that the program still has stay valid."""
        self._native.close()
        self._tensors = None

    def __enter__(self) -> "Publication":
        self._native.version()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a Publication is for one process. Call attach({self.name!r}) in the other."
        )

    def __repr__(self) -> str:
        try:
            return f"<Publication {self.name!r}, version {self.version}>"
        except RuntimeError:
            return f"<Publication {self.name!r}, closed>"


@dataclasses.dataclass(frozen=True)
class PublicationRecord:
    """What ``publications`` says of one. ``record["name"]`` is ``record.name``."""

    __module__ = "torch_ipcrc"

    name: str
    version: int
    nbytes: int
    #: The processes that have it open, each as its own PID namespace numbers it.
    pids: list[int]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def publish(name: str, obj: Any, replace: bool = False) -> Publication:
    """Opens what ``share`` takes to every process of this user, under a name, with no GPU copy.

    A name that is in use raises ``FileExistsError``. With ``replace``, the earlier publication
    loses the name, and its members keep it open. Each has its own turns, so publish other memory.
    """
    encoded = _encode(name)
    ticket = Ticket(send(obj, 1, math.inf))
    try:
        opened = _native.publish(encoded, _key(encoded), bytes(ticket), bool(replace), PEER_TIMEOUT)
    except FileExistsError as error:
        raise FileExistsError(f"{name!r}: {error}") from None
    finally:
        ticket.revoke()
    return Publication(name, *opened)


def attach(name: str, timeout: float | None = 30) -> Publication:
    """Opens a publication on the same memory, from any process that has it, and wakes it.

    It waits ``timeout`` seconds for the name to appear, or for ever with None.
    """
    return Publication(name, *open_by_name(name, timeout, only_to_keep=False))


def open_by_name(
    name: str, timeout: float | None, only_to_keep: bool
) -> tuple["_native.Publication", Any]:
    key, limit = _key(_encode(name)), as_limit(timeout)
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        try:
            if opened := _native.attach(key, max(limit - waited, _LEAST_PATIENCE), only_to_keep):
                return opened
        # The member that answered has ended since, and another may have it.
        except (PeerGoneError, StaleMessageError):
            if waited >= max(limit, _LEAST_PATIENCE):
                raise
        except torch.OutOfMemoryError:
            if waited >= limit:
                raise
        else:
            if waited >= limit:
                raise TimeoutError(
                    f"no process of this user has published {name!r} within {limit:g} s, or all "
                    "that had it open have ended. publications() lists those that there are. "
                    "Between containers, set TORCH_IPCRC_DIR on both sides."
                )
        time.sleep(min(max(waited / 16, 1e-3), 0.02))


def publications() -> list[PublicationRecord]:
    """Those of this user that can be reached from here, by name."""
    rows = _native.publications(os.fsencode(settings().dir), _LEAST_PATIENCE)
    records = (PublicationRecord(row[0].decode(errors="surrogatepass"), *row[1:]) for row in rows)
    return sorted(records, key=lambda record: record.name)


def _encode(name: object) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a publication's name is a string, and this is {type(name).__name__}.")
    if not 0 < len(name) <= LONGEST_NAME:
        raise ValueError(f"a name has 1 to {LONGEST_NAME} characters, and this has {len(name)}.")
    return name.encode(errors="surrogatepass")


def _key(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()
