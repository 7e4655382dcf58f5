"""A signal that comes around a turn with a publication."""

import uuid

import pytest

PREAMBLE = """
import random, threading, pytest

policy = ipcrc.publish(name, [])

def occupy(turn, until):
    inside = threading.Event()
    def run():
        with turn():
            inside.set()
            until()
    (thread := threading.Thread(target=run)).start()
    inside.wait()
    return thread
"""


@pytest.fixture
def member(spawn):
    peer = spawn()
    peer.run(PREAMBLE, name=str(uuid.uuid4()))
    return peer


def test_ctrl_c_that_also_ends_the_readers_leaves_no_write_incomplete(member):
    member.run(
        """
        def interrupt_the_waiting_writer():
            def is_kept_out():
                try:
                    with policy.reading(timeout=0):
                        return
                except TimeoutError:
                    kept_out.set()
            while not kept_out.is_set():
                (probe := threading.Thread(target=is_kept_out)).start(), probe.join()
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)

        for _ in range(5):
            kept_out = threading.Event()
            reader = occupy(policy.reading, interrupt_the_waiting_writer)
            with pytest.raises(KeyboardInterrupt), policy.writing():
                time.sleep(20)
            reader.join()
            with policy.reading() as version:
                assert version == 0
        """
    )


def test_a_handlers_read_waits_for_the_writer_that_its_thread_waits_for(member, tmp_path):
    member.run(
        """
        os.dup2(os.open(stderr, os.O_WRONLY | os.O_CREAT), 2)

        def handler(*_):
            handling.set()
            with policy.reading() as version:
                seen.append(version)

        seen, handling = [], threading.Event()
        signal.signal(signal.SIGALRM, handler)
        occupy(policy.writing, lambda: (handling.wait(), time.sleep(0.05)))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with policy.reading() as version:
            assert seen == [version] == [1]
        """,
        stderr=tmp_path / "stderr",
    )
    assert (tmp_path / "stderr").read_text() == ""


def test_no_turn_outlasts_the_block_that_ctrl_c_ends(member):
    member.run(
        """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        delays = random.Random(0)
        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 5e-4))
                while True:
                    with policy.reading():
                        time.monotonic()
            except KeyboardInterrupt:
                with policy.writing(timeout=0):
                    pass
        """
    )
    assert member.get("policy.version") == 500
