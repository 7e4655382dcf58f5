"""The bytes of a ticket: a header, a JSON manifest, and one message for each storage with data."""

import json
import struct
import zlib
from typing import Any, NamedTuple

from ._errors import BadMessageError

_MAGIC, _VERSION = b"IPCT", 1
# Magic, version, size of the manifest, size of the messages, CRC-32 of both.
_HEADER = struct.Struct("<4sIIII")


class Contents(NamedTuple):
    tree: Any
    tensors: list[list[Any]]
    # For each storage, its device and its size. Those with data have a message, in this order.
    storages: list[tuple[str, int]]
    messages: list[tuple[bytes, bytes]]


def bad_ticket(fault: str) -> BadMessageError:
    return BadMessageError(
        f"this ticket {fault}. Pass it on unchanged, and run the same version of torch_ipcrc on "
        "both sides."
    )


def encode(contents: Contents, pad_to: int = 0) -> bytes:
    sizes = [(len(handle), len(delivery)) for handle, delivery in contents.messages]
    messages = b"".join(part for message in contents.messages for part in message)
    manifest = json.dumps([*contents[:3], sizes], separators=(",", ":")).encode()
    manifest = manifest.ljust(pad_to - _HEADER.size - len(messages))
    body = manifest + messages
    return _HEADER.pack(_MAGIC, _VERSION, len(manifest), len(messages), zlib.crc32(body)) + body


def decode(data: bytes) -> Contents:
    if not data.startswith(_MAGIC):
        raise bad_ticket("was not made by share()")
    if len(data) < _HEADER.size:
        raise bad_ticket("is cut short")
    _, version, manifest_size, messages_size, checksum = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise bad_ticket("is of another version")
    at = _HEADER.size + manifest_size
    if len(data) != at + messages_size:
        raise bad_ticket("is cut short" if len(data) < at + messages_size else "is too long")
    if zlib.crc32(memoryview(data)[_HEADER.size :]) != checksum:
        raise bad_ticket("is damaged")
    try:
        tree, tensors, storages, sizes = json.loads(data[_HEADER.size : at])
        messages = []
        for handle_size, delivery_size in sizes:
            middle, end = at + handle_size, at + handle_size + delivery_size
            messages.append((data[at:middle], data[middle:end]))
            at = end
        return Contents(tree, tensors, [(str(d), int(size)) for d, size in storages], messages)
    except (ValueError, TypeError, RecursionError, OverflowError) as error:
        raise bad_ticket("is malformed") from error
