"""Turns with a publication, while the members' streams are held up."""

import uuid

import pytest

import torch_ipcrc as ipcrc

pytestmark = pytest.mark.cuda

# It loads the kernels and makes PyTorch's streams. Both would wait for a stream that is held.
PREAMBLE = """
import pytest
from libcuda import hold
seen = filled(0, "cuda").copy_(filled(0, "cuda"))
holds(seen, 0)
side = torch.cuda.Stream()
"""


@pytest.fixture
def members(spawn):
    trainer, engine, name = spawn(), spawn(), str(uuid.uuid4())
    trainer.run(PREAMBLE + "policy = ipcrc.publish(name, filled(0, 'cuda'))", name=name)
    engine.run(PREAMBLE + "policy = ipcrc.attach(name); finish('cuda')", name=name)
    return trainer, engine


def test_turns_order_the_streams_and_wait_for_no_device(members):
    trainer, engine = members
    trainer.run("with policy.writing(): release = hold(); policy.tensors.fill_(1)")
    engine.run("with policy.reading() as version: seen.copy_(policy.tensors)")
    trainer.run("with torch.cuda.stream(side), policy.writing(): policy.tensors.fill_(2)")
    assert engine.get("version, torch.cuda.current_stream().query()") == (1, False)
    trainer.run("release()")
    assert (
        engine.get("holds(seen, 1), policy.wait_newer(1), holds(policy.tensors, 2)") == (True,) * 3
    )


def test_a_write_starts_after_the_work_of_earlier_readers(members):
    trainer, engine = members
    engine.run("with policy.reading(): release = hold(); seen.copy_(policy.tensors)")
    trainer.run("with policy.writing(): policy.tensors.fill_(1)")
    assert not trainer.get("policy.wait_newer(0, timeout=0.2)")
    assert engine.get("release(), holds(seen, 0), policy.wait_newer(0)") == (None, True, True)


def test_a_reader_that_closes_it_in_its_turn_still_hears_of_half_an_update(members):
    trainer, engine = members
    trainer.run("with policy.writing(): release = hold(); policy.tensors.fill_(1)")
    engine.run("turn = policy.reading(); turn.__enter__(); seen.copy_(policy.tensors)")
    trainer.kill()
    with pytest.raises(ipcrc.IncompleteUpdateError, match="before its kernels were done"):
        engine.run("policy.close(); finish('cuda'); turn.__exit__(None, None, None)")


def test_a_writer_that_dies_before_its_kernels_have_run_makes_no_whole_version(members):
    trainer, engine = members
    trainer.run("with policy.writing(): release = hold(); policy.tensors.fill_(1)")
    engine.run("turn = policy.reading(); turn.__enter__(); seen.copy_(policy.tensors)")
    trainer.kill()
    for source in "finish('cuda'); turn.__exit__(None, None, None)", "with policy.reading(): pass":
        with pytest.raises(ipcrc.IncompleteUpdateError, match="before its kernels were done"):
            engine.run(source)
    assert not engine.get("policy.wait_newer(0, timeout=0)")
    engine.run("with policy.writing(): policy.tensors.fill_(2)")
    engine.run("with policy.reading() as version: assert holds(policy.tensors, version)")


def test_a_reader_that_dies_before_its_kernels_have_run_lets_the_writers_stream_go(members):
    trainer, engine = members
    engine.run("with policy.reading(): release = hold()")
    trainer.run("with policy.writing(): policy.tensors.fill_(1)")
    engine.kill()
    assert trainer.get("holds(policy.tensors, 1)")


def test_turns_go_around_a_graphs_replay_and_the_graph_survives_sleeps(members):
    trainer, engine = members
    engine.run(
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            with pytest.raises(ipcrc.IpcError, match="around the graph's replay"), policy.reading():
                pass
            seen.copy_(policy.tensors)
        """
    )
    for version in 1, 2:
        engine.run("ipcrc.sleep()")
        trainer.run(
            f"ipcrc.wake()\nwith policy.writing(): policy.tensors.fill_({version})\nipcrc.sleep()"
        )
        engine.run("ipcrc.wake()\nwith policy.reading(): graph.replay()")
        assert engine.get(f"holds(seen, {version})")


def test_a_reader_whose_queue_is_full_goes_on_when_the_writer_dies(members):
    trainer, engine = members
    trainer.run("with policy.writing(): release = hold(); policy.tensors.fill_(1)")
    engine.run(
        """
        import threading
        turns = [0]
        def read():
            with pytest.raises(ipcrc.IncompleteUpdateError):
                while True:
                    with policy.reading():
                        turns[0] += 1
        def is_blocked():
            before = turns[0]
            time.sleep(0.2)
            return turns[0] == before > 0
        (reader := threading.Thread(target=read, daemon=True)).start()
        eventually(is_blocked)
        """
    )
    trainer.kill()
    engine.run("eventually(lambda: not reader.is_alive())")


def test_waiting_for_a_version_tells_the_writes_of_two_members_apart(members):
    trainer, engine = members
    trainer.run("with policy.writing(): release = hold(); policy.tensors.fill_(1)")
    engine.run("with policy.writing(): policy.tensors.fill_(2)")
    trainer.run("with policy.writing(): release_last = hold(); policy.tensors.fill_(3)")
    assert not engine.get("policy.wait_newer(0, timeout=0.1)")
    trainer.run("release()")
    assert engine.get("policy.wait_newer(1, 20), policy.wait_newer(2, 0.1)") == (True, False)
    trainer.run("release_last()")
    assert engine.get("policy.wait_newer(2, 20)")


def test_a_turn_on_a_side_stream_keeps_the_memory_beyond_the_close(members):
    trainer, engine = members
    engine.run(
        """
        with policy, torch.cuda.stream(side), policy.reading():
            release = hold()
            seen.copy_(policy.tensors)
        """
    )
    trainer.run("policy.close(); ipcrc.holders(); junk = overwrite_free_memory('cuda')")
    assert engine.get("release(), finish('cuda'), holds(seen, 0)")[-1]
