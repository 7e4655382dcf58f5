"""Publications between real processes, on both back ends."""

import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import uuid

import expecttest
import pytest
import torch
from peers import ROOT, eventually, filled, holds, python_environment, run_command, run_python

import torch_ipcrc as ipcrc
from torch_ipcrc._cli import _ps

PREAMBLE = """
import os, threading, pytest

def fill(value):
    for tensor in policy.tensors.values():
        tensor.fill_(value)

def write():
    with policy.writing() as version:
        fill(version + 1)
    finish(device)

def read(timeout=None):
    with policy.reading(timeout) as version:
        assert all(holds(tensor, version) for tensor in policy.tensors.values())
    return version
"""
PUBLISH = """
with ipcrc.region("weights"):
    policy = ipcrc.publish(name, {"w": filled(0, device), "b": filled(0, device, 512)})
finish(device)
"""
ATTACH = "with ipcrc.region('weights'): policy = ipcrc.attach(name)"
SLEEP = "ipcrc.sleep('weights', device=device)"


@pytest.fixture
def name():
    return f"policy {uuid.uuid4()}"


@pytest.fixture
def start(spawn, device, name):
    def member(source):
        peer = spawn()
        peer.run(PREAMBLE + source, device=device, name=name)
        return peer

    return member


def listed(name):
    return next((one for one in ipcrc.publications() if one.name == name), None)


def test_members_see_each_others_writes_and_the_name_ends_with_the_last(start, name):
    trainer, engine = start(PUBLISH), start(ATTACH)
    assert engine.get("read(), policy.wait_newer(0, timeout=0)") == (0, False)
    trainer.run("write()"), engine.run("assert policy.wait_newer(0) and read() == 1; write()")
    assert trainer.get("read(), policy.version") == (2, 2)
    assert listed(name) == ipcrc.PublicationRecord(
        name, 2, 4 * 2**20 + 512, sorted([trainer.pid, engine.pid])
    )

    trainer.run("policy.close()")
    assert listed(name).pids == [engine.pid]
    engine.run("kept = policy.tensors['w']; del policy")
    assert listed(name) is None and engine.get("holds(kept, 2)")
    engine.run("del kept; finish(device)")
    eventually(lambda: trainer.get("ipcrc.holders() == []"))


def test_it_outlives_every_process_that_ever_had_it(start):
    member = start(PUBLISH)
    for version in 1, 2, 3:
        member.run("write()")
        member, earlier = start(ATTACH), member
        earlier.kill()
        assert member.get("read()") == version


def test_attach_wakes_it_after_the_publisher_has_ended(start):
    trainer, engine = start(PUBLISH), start(ATTACH)
    trainer.run("write();" + SLEEP), engine.run(SLEEP), trainer.kill()
    restarted = start(ATTACH)
    assert restarted.get("read(), write()") == (1, None)
    assert engine.get("ipcrc.wake(device=device), read()") == (None, 2)


def test_the_publisher_attaches_to_what_it_has_asleep(start):
    trainer = start(PUBLISH + "write();" + SLEEP)
    assert trainer.get("holds(ipcrc.attach(name).tensors['w'], 1)")


def test_received_tensors_can_be_published_and_sleep_with_their_region(start, device):
    owner = start("made = filled(0, device); finish(device)")
    trainer = start("")
    trainer.run(
        """
        with ipcrc.region("weights"):
            received = ipcrc.receive(ticket)
        policy = ipcrc.publish(name, {"w": received})
        write()
        assert ipcrc.sleep("weights", device=device) == received.nbytes
        """,
        ticket=owner.get("ipcrc.share(made)"),
    )
    owner.kill()
    assert start(ATTACH).get("read()") == 1


@pytest.mark.parametrize("end", ["is killed", "raises"])
def test_half_an_update_is_refused_until_the_next_whole_one(start, end):
    trainer, engine = start(PUBLISH), start(ATTACH)
    trainer.run("turn = policy.writing(); turn.__enter__(); policy.tensors['w'].fill_(1)")
    with pytest.raises(TimeoutError, match=f"process {trainer.pid} is writing"):
        engine.run("read(timeout=0.05)")
    trainer.kill() if end == "is killed" else trainer.run(
        "turn.__exit__(KeyError, KeyError(), None)"
    )
    for _ in range(2):
        with pytest.raises(
            ipcrc.IncompleteUpdateError, match=r"inside writing\(\).*wait_newer\(0\)"
        ):
            engine.run("read()")
    start(ATTACH).run("write()")
    assert engine.get("read()") == 1


def test_a_reader_that_is_killed_holds_no_writer_up(start):
    trainer, engine = start(PUBLISH), start(ATTACH)
    engine.run("turn = policy.reading(); turn.__enter__()")
    with pytest.raises(ipcrc.PeerTimeoutError, match=f"process {engine.pid} is reading"):
        trainer.run("with policy.writing(timeout=0.05): pass")
    assert trainer.get("read()") == 0
    engine.kill()
    assert trainer.get("write(), read()") == (None, 1)


def test_contents_that_no_sleeper_kept_are_not_read_as_whole(start):
    trainer, engine = start(PUBLISH), start(ATTACH)
    for member in trainer, engine:
        member.run("ipcrc.sleep('weights', keep=False, device=device)")
    for member in trainer, engine:
        member.run("ipcrc.wake(device=device)")
    with pytest.raises(ipcrc.IncompleteUpdateError, match="lost in a sleep"):
        engine.run("read()")
    trainer.run("write()")
    assert engine.get("read()") == 1


def test_a_write_makes_up_only_for_a_loss_that_it_has_woken_from(start):
    lose = "ipcrc.sleep('weights', keep=False, device=device)"
    trainer = start(PUBLISH + f"with policy.writing(): fill(1); {lose}")
    with pytest.raises(ipcrc.IncompleteUpdateError, match="lost in a sleep"):
        trainer.run("ipcrc.wake(device=device); read()")
    trainer.run(f"with policy.writing(): {lose}; ipcrc.wake(device=device); fill(2)")
    assert trainer.get("read()") == 2


def test_a_reader_that_closes_it_in_its_turn_still_hears_of_a_loss(start):
    lose = "ipcrc.sleep('weights', keep=False, device=device); ipcrc.wake(device=device)"
    with pytest.raises(ipcrc.IncompleteUpdateError, match="lost in a sleep"):
        start(PUBLISH + f"with policy.reading(): {lose}; policy.close()")


def test_it_is_not_lost_in_silence_when_only_a_neighbour_is_kept(start):
    trainer, other = start(""), start("")
    trainer.run(
        """
        with ipcrc.region("weights"):
            neighbour = filled(0, device, 2**16)
            policy = ipcrc.publish(name, {"w": filled(0, device, 2**16)})
        write()
        """
    )
    ticket = trainer.get("ipcrc.share(neighbour)")
    other.run(f"with ipcrc.region('weights'): kept = ipcrc.receive(ticket)\n{SLEEP}", ticket=ticket)
    trainer.run("ipcrc.sleep('weights', keep=False, device=device); ipcrc.wake(device=device)")
    assert trainer.get("read()") == 1


def test_readers_and_writers_that_never_pause_all_get_turns(start):
    members = [start(PUBLISH), start(ATTACH), start(ATTACH)]
    loop = """
        counts, stop = [0, 0], threading.Event()
        def loop(index, turn):
            while not stop.is_set():
                turn()
                counts[index] += 1
        threads = [threading.Thread(target=loop, args=pair) for pair in enumerate((read, write))]
        [thread.start() for thread in threads]
        """
    for member in members:
        member.run(loop)
    eventually(lambda: all(member.get("min(counts)") >= 20 for member in members))
    for member in members:
        member.run(
            "assert all(t.is_alive() for t in threads); stop.set(); [t.join() for t in threads]"
        )
    assert members[0].get("read()") == sum(member.get("counts[1]") for member in members)


def test_replacing_takes_the_name_and_leaves_the_members_their_memory(start, name, device):
    old = start(PUBLISH + "write()")
    with pytest.raises(FileExistsError, match="replace=True"):
        ipcrc.publish(name, {"w": filled(0, device)})
    with ipcrc.publish(name, {"w": filled(0, device)}, replace=True):
        assert start(ATTACH + "; policy.close()").get("1") and listed(name).version == 0
        assert old.get("read()") == 1
    with pytest.raises(TimeoutError, match="no process of this user has published"):
        ipcrc.attach(name, timeout=0)
    ipcrc.publish(name, {}).close()


def test_keep_has_it_through_deaths_sleeps_and_a_replacement(start, name):
    trainer = start(PUBLISH + "write()")
    command = [sys.executable, "-m", "torch_ipcrc", "keep", name]
    environment = python_environment(CUDA_VISIBLE_DEVICES="")
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as keep:
        try:
            assert "now at version 1" in keep.stdout.readline()
            for version, last_act in enumerate(["write()", "write();" + SLEEP, "write()"], 1):
                trainer.kill()
                trainer = start(ATTACH)
                assert trainer.get("read()") == version
                trainer.run(last_act)
            trainer.run(
                "policy = ipcrc.publish(name, {'w': filled(0, device)}, True); finish(device)"
            )
            assert "now at version 0" in keep.stdout.readline()
            trainer.kill()
            assert start(ATTACH).get("read(), list(policy.tensors)") == (0, ["w"])
        finally:
            keep.send_signal(signal.SIGINT)
    assert keep.returncode == 0


def test_attach_waits_for_the_name_and_ctrl_c_ends_every_wait(name):
    later = threading.Timer(0.1, lambda: opened.append(ipcrc.publish(name, [filled(3, "cpu")])))
    opened = []
    later.start()
    with ipcrc.attach(name) as policy:
        later.join()
        assert holds(policy.tensors[0], 3)
        entered, leave = threading.Event(), threading.Event()

        def occupy():
            with opened[0].writing():
                entered.set(), leave.wait()

        (other := threading.Thread(target=occupy)).start()
        entered.wait()
        waits = policy.reading().__enter__, policy.writing().__enter__, lambda: policy.wait_newer(9)
        for wait in (*waits, lambda: ipcrc.attach(name + "?", None)):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
        leave.set(), other.join()
        with policy.writing(timeout=5) as version:
            assert version == 1
    opened.pop().close()


@pytest.mark.parametrize("text", ["a/../b", " \n\0", "重み" * 100, "\udcff", "x" * 219])
def test_a_name_may_hold_any_text(name, text):
    with ipcrc.publish(text + name[7:], {"step": 1}), ipcrc.attach(text + name[7:]) as policy:
        assert policy.tensors == {"step": 1} and listed(text + name[7:]).pids == [os.getpid()]


def test_misuse_gets_a_clear_error(name):
    def error_of(action):
        with pytest.raises((TypeError, ValueError, ipcrc.IpcError)) as caught:
            action()
        return f"{caught.typename}: {caught.value}\n".replace(name, "NAME")

    def nested(outer, inner):
        with outer(), inner():
            pass

    policy, again = ipcrc.publish(name, torch.ones(2)), ipcrc.attach(name)
    messages = [
        error_of(action)
        for action in (
            lambda: ipcrc.publish("", []),
            lambda: ipcrc.attach("x" * 256),
            lambda: ipcrc.attach(b"name"),
            lambda: policy.reading(timeout=-1),
            lambda: policy.wait_newer(None),
            lambda: pickle.dumps(policy),
            lambda: nested(*[functools.cache(policy.reading)] * 2),
            lambda: nested(policy.reading, again.writing),
            lambda: nested(policy.writing, policy.reading),
        )
    ]
    with policy.writing():
        pass
    nested(policy.reading, again.reading)
    policy.close(), policy.close(), again.close()
    uses = lambda: policy.tensors, lambda: policy.version, lambda: policy.wait_newer(0)
    (closed,) = {error_of(use) for use in (*uses, policy.reading().__enter__, policy.__enter__)}
    expecttest.assert_expected_inline(
        "".join([*messages, closed]),
        """\
ValueError: a name has 1 to 255 characters, and this has 0.
ValueError: a name has 1 to 255 characters, and this has 256.
TypeError: a publication's name is a string, and this is bytes.
ValueError: timeout must be 0 or more seconds, and is -1.
TypeError: version is an int, such as reading() gives, and this is None.
TypeError: a Publication is for one process. Call attach('NAME') in the other.
IpcError: this turn has been entered before. Call reading() or writing() again.
IpcError: writing() inside reading() of the same publication would wait for ever, since this thread has the turn. Leave the outer block first.
IpcError: reading() inside writing() of the same publication would wait for ever, since this thread has the turn. Leave the outer block first.
IpcError: this publication is closed. Call attach() to open it again.
""",
    )


def test_a_forked_child_must_attach_by_itself_and_harms_nothing(spawn, name):
    spawn().run(
        PREAMBLE
        + PUBLISH
        + """
def in_child():
    with pytest.raises(ipcrc.IpcError, match="forked from. Call attach"):
        read()
    policy.close()
    with ipcrc.attach(name) as own, pytest.raises(TimeoutError), own.reading(0.01):
        pass

with policy.writing():
    if (child := os.fork()) == 0:
        in_child()
    else:
        assert os.waitpid(child, 0)[1] == 0
        fill(1)
if child == 0:
    os._exit(0)
assert read() == 1
""",
        device="cpu",
        name=name,
    )


def test_ps_lists_it_under_each_member(name):
    with ipcrc.publish(name, filled(1, "cpu")):
        (record,) = [
            one for one in json.loads(json.dumps(_ps.processes())) if one["pid"] == os.getpid()
        ]
        line = f"  publication {name!r}: version 0, 4 MiB, open in {os.getpid()}"
        assert line in list(_ps.describe(record))


def test_ps_prints_a_name_that_its_terminal_lacks_the_letters_for(name):
    with ipcrc.publish(name + "é", filled(1, "cpu")):
        done = run_command([sys.executable, "-m", "torch_ipcrc", "ps"], PYTHONIOENCODING="ascii")
    assert name + r"\xe9" in done.stdout


def test_threads_publish_at_once_in_a_folder(name, tmp_path):
    source = f"""
        import torch, torch_ipcrc as ipcrc
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda i: ipcrc.publish(f"{name} {{i}}", []).close(), range(2000)))
        """
    assert run_python(source, TORCH_IPCRC_DIR=tmp_path).stderr == ""


def test_reads_that_overlap_on_one_thread_are_reported_once(name, capfd):
    with ipcrc.publish(name, []) as policy:
        with policy.reading(), policy.reading():
            pass
        assert capfd.readouterr().err == ""
        for _ in range(2):
            first, second = policy.reading(), policy.reading()
            first.__enter__(), second.__enter__()
            first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert capfd.readouterr().err.count("Don't await or yield inside reading()") == 1
