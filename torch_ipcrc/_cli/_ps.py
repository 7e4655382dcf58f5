"""``ps`` and ``revoke``: looking at the processes that share, from outside."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _native
from .._errors import IpcError
from .._settings import settings
from .._sharing import publications
from .._sharing._structure import HOST_INDEX

# Seconds for all processes together. One that is stopped never answers.
_PATIENCE = 3.0
# The values of UsageSummary::Kind.
_OWNED, _UNOPENED, _HOLDER, _HELD, _ORPHANED, _ASLEEP, _BACKUPS = range(1, 8)

_Record = dict[str, Any]


def processes() -> list[_Record]:
    """What ``ps --json`` prints."""
    records, published = [], publications()
    for name, pid, report, fault in _native.survey(os.fsencode(settings().dir), _PATIENCE):
        own_pid, command, rows, left_out = report or (None, _command_of(pid), [], 0)
        records.append(
            {
                "id": f"{name:016x}",
                "pid": pid or own_pid,
                "in_this_pid_namespace": pid != 0,
                "command": [word.decode(errors="replace") for word in _words(command)],
                "error": fault or None,
                "devices": _devices(rows),
                "publications": [vars(one) for one in published if own_pid in one.pids],
                "rows_left_out": left_out,
            }
        )
    return sorted(records, key=lambda record: (record["pid"] or 0, record["id"]))


def _command_of(pid: int) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def _words(command: bytes) -> list[bytes]:
    return command.rstrip(b"\0").split(b"\0") if command.strip(b"\0") else []


def _devices(rows: list["_native._Row"]) -> list[_Record]:
    devices: dict[int, _Record] = {}
    for kind, index, uuid, pid, count, nbytes, limbo_bytes, oldest_s in rows:
        device = devices.setdefault(
            index,
            {
                "device": "cpu" if index == HOST_INDEX else f"cuda:{index}",
                "uuid": None if index == HOST_INDEX else uuid,
                "owned": {"blocks": 0, "bytes": 0, "limbo_bytes": 0},
                "unopened": {"messages": 0, "bytes": 0, "limbo_bytes": 0, "oldest_s": 0.0},
                "holders": [],
                "held": [],
                "sleeping_bytes": 0,
                "backup_bytes": 0,
            },
        )
        sizes = {"bytes": nbytes, "limbo_bytes": limbo_bytes}
        if kind == _OWNED:
            device["owned"] = {"blocks": count, **sizes}
        elif kind == _UNOPENED:
            device["unopened"] = {"messages": count, **sizes, "oldest_s": round(oldest_s, 3)}
        elif kind == _HOLDER:
            device["holders"].append({"pid": pid, "blocks": count, **sizes})
        elif kind in (_HELD, _ORPHANED):
            owner = {"owner_pid": pid, "owner_alive": kind == _HELD}
            device["held"].append({**owner, "blocks": count, "bytes": nbytes})
        elif kind in (_ASLEEP, _BACKUPS):
            device["sleeping_bytes" if kind == _ASLEEP else "backup_bytes"] = nbytes
    return [devices[index] for index in sorted(devices)]


def describe(record: _Record) -> Iterator[str]:
    """The lines of ``ps`` for one process."""
    where = "" if record["in_this_pid_namespace"] else f" (in another container; id {record['id']})"
    command = _printable(" ".join(record["command"]))
    yield f"process {record['pid'] or '?'}{where}: {command}"
    if record["error"]:
        yield f"  {_printable(record['error'])}"
    elif not record["devices"] and not record["publications"]:
        yield "  shares and holds nothing now"
    for device in record["devices"]:
        yield from (f"  {device['device']}: {line}" for line in _describe_device(device))
    for one in record["publications"]:
        size, pids = _native.format_size(one["nbytes"]), ", ".join(map(str, one["pids"]))
        yield f"  publication {one['name']!r}: version {one['version']}, {size}, open in {pids}"
    if record["rows_left_out"]:
        yield f"  and {record['rows_left_out']} more lines, which did not fit in its answer"


def _describe_device(device: _Record) -> Iterator[str]:
    if device["owned"]["blocks"]:
        yield f"owns {_amount(device['owned'], 'block')}"
    for holder in device["holders"]:
        yield f"process {holder['pid']} holds {_amount(holder, 'block')}"
    if (unopened := device["unopened"])["messages"]:
        age = f"the oldest is {unopened['oldest_s']:.1f} s old"
        yield f"unopened: {_amount(unopened, 'message')}; {age}"
    for held in device["held"]:
        fate = "" if held["owner_alive"] else ", which has ended"
        yield f"holds {_amount(held, 'block')} of process {held['owner_pid']}{fate}"
    if device["sleeping_bytes"]:
        yield f"asleep: {_native.format_size(device['sleeping_bytes'])}"
    if device["backup_bytes"]:
        yield f"backups in host memory: {_native.format_size(device['backup_bytes'])}"


def _amount(sizes: _Record, noun: str) -> str:
    count, limbo = sizes[f"{noun}s"], sizes.get("limbo_bytes")
    in_limbo = f", {_native.format_size(limbo)} in limbo" if limbo else ""
    return f"{count:,} {noun}{'s' * (count != 1)} ({_native.format_size(sizes['bytes'])}{in_limbo})"


def _printable(text: str) -> str:
    """Another process's text must not be able to drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def run_ps(as_json: bool) -> None:
    records = processes()
    if as_json:
        print(json.dumps(records, indent=2))
        return
    lines = [line for record in records for line in describe(record)]
    print("\n".join(lines) or "No process that can be reached from here shares tensors.")


def run_revoke(process: str, older_than: float) -> None:
    records = processes()
    # A PID from another namespace counts only if none of ours is the same.
    matches = [r for r in records if process in (r["id"], str(r["pid"]))]
    matches = [r for r in matches if r["in_this_pid_namespace"]] or matches
    if len(matches) != 1:
        fault = "Several processes have" if matches else "No process that shares has"
        raise SystemExit(
            f"{fault} the PID or id {process!r}. `python -m torch_ipcrc ps` lists them."
        )
    name, pid = int(matches[0]["id"], 16), matches[0]["pid"] or 0
    try:
        count = _native.revoke_in(os.fsencode(settings().dir), name, pid, older_than, _PATIENCE)
    except IpcError as error:
        raise SystemExit(str(error)) from None
    print(f"Gave up {count:,} unopened message{'s' * (count != 1)} of process {pid}.")
