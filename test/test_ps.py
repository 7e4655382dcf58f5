"""`python -m torch_ipcrc ps` and `revoke`."""

import json
import re
import subprocess
import sys

import pytest
from expecttest import assert_expected_inline
from peers import MIB, python_command, python_environment, run_command

import torch_ipcrc as ipcrc
from torch_ipcrc._cli import _ps


def command_line(*arguments):
    command = [sys.executable, "-W", "ignore", "-m", "torch_ipcrc", *map(str, arguments)]
    return run_command(command)


def record_of(pid, records=None):
    [record] = [record for record in records or _ps.processes() if record["pid"] == pid]
    return record


def test_it_shows_who_keeps_what_alive(spawn):
    owner, holder, dead = spawn(), spawn(), spawn()
    tickets = [
        owner.get("ipcrc.share(kept := filled(1, 'cpu', MIB))"),
        owner.get("ipcrc.share(filled(2, 'cpu', 2 * MIB))"),
        dead.get("ipcrc.share(filled(3, 'cpu', 8 * MIB))"),
    ]
    holder.run("held = [ipcrc.receive(ticket) for ticket in tickets]", tickets=tickets)
    owner.run("lost = filled(4, 'cpu'); ipcrc.share(lost); ipcrc.share(lost); del lost")
    dead.kill()
    holder.run("ipcrc.share(held[2])")

    records = json.loads(command_line("ps", "--json").stdout)
    assert dead.pid not in [record["pid"] for record in records]
    assert "forkserver" in " ".join(record_of(owner.pid, records)["command"])
    [device] = record_of(owner.pid, records)["devices"]
    assert device["holders"] == [
        {"pid": holder.pid, "blocks": 2, "bytes": 3 * MIB, "limbo_bytes": 2 * MIB}
    ]
    assert 0 < device["unopened"]["oldest_s"] < 600

    lines = []
    for peer in owner, holder:
        lines += _ps.describe({**record_of(peer.pid, records), "command": ["train.py"]})
    text = re.sub(r"[\d.]+ s old", "N s old", "\n".join(lines))
    for name, peer in {"OWNER": owner, "HOLDER": holder, "DEAD": dead}.items():
        text = text.replace(f"process {peer.pid}", f"process {name}")
    assert_expected_inline(
        text,
        """\
process OWNER: train.py
  cpu: owns 3 blocks (7 MiB, 6 MiB in limbo)
  cpu: process HOLDER holds 2 blocks (3 MiB, 2 MiB in limbo)
  cpu: unopened: 2 messages (4 MiB, 4 MiB in limbo); the oldest is N s old
process HOLDER: train.py
  cpu: unopened: 1 message (8 MiB, 8 MiB in limbo); the oldest is N s old
  cpu: holds 2 blocks (3 MiB) of process OWNER
  cpu: holds 1 block (8 MiB) of process DEAD, which has ended""",
    )


def test_it_names_the_device(device, spawn):
    owner = spawn()
    owner.run("ipcrc.share(filled(7, device))", device=device)
    [shown] = record_of(owner.pid)["devices"]
    assert shown["device"] == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert shown["unopened"]["limbo_bytes"] == 4 * MIB


def test_a_stopped_process_is_listed_and_hides_no_other(spawn, monkeypatch):
    monkeypatch.setattr(_ps, "_PATIENCE", 1)
    stopped, running = spawn(), spawn()
    for peer in stopped, running:
        peer.run("ipcrc.share(filled(7, 'cpu'))")
    stopped.stop()
    records = _ps.processes()
    assert "did not answer" in record_of(stopped.pid, records)["error"]
    assert record_of(stopped.pid, records)["command"] == record_of(running.pid, records)["command"]
    assert record_of(running.pid, records)["devices"]


def test_control_characters_in_a_command_line_are_printed_as_text():
    source = (
        "from peers import *; ipcrc.share(filled(7, 'cpu')).revoke(); print(flush=True); input()"
    )
    command = [*python_command(source), "\x1b[2J\r\n\x9b\u202e", b"\xff"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=python_environment(), **pipes) as process:
        process.stdout.readline()
        printed = command_line("ps").stdout
        process.communicate(b"\n")
    [line] = [line for line in printed.split("\n") if line.startswith(f"process {process.pid}:")]
    assert line.endswith(r"\x1b[2J\r\n\x9b\u202e " + "\ufffd")


def test_revoke_frees_the_old_messages_of_one_running_process(spawn, capsys):
    owner, bystander = spawn(), spawn()
    tickets = [peer.get("ipcrc.share(filled(7, 'cpu'))") for peer in (owner, bystander)]
    _ps.run_revoke(record_of(owner.pid)["id"], older_than=1000)
    assert capsys.readouterr().out == f"Gave up 0 unopened messages of process {owner.pid}.\n"
    assert "Gave up 1 unopened message of" in command_line("revoke", owner.pid).stdout
    assert [peer.get("len(ipcrc.holders())") for peer in (owner, bystander)] == [0, 1]
    with pytest.raises(ipcrc.StaleMessageError):
        ipcrc.receive(tickets[0])


def test_revoke_explains_a_process_that_it_cannot_find():
    with pytest.raises(SystemExit, match="No process that shares has the PID or id 'train'"):
        _ps.run_revoke("train", 0)
