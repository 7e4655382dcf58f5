"""Regions, sleep and wake, on both back ends. Each test has a process of its own."""

import expecttest
import pytest
import torch

import torch_ipcrc as ipcrc
from torch_ipcrc._cli import _ps

PREAMBLE = """
import contextlib, os, threading
from multiprocessing.reduction import ForkingPickler
import pytest

def record(tag):
    (found,) = [one for one in ipcrc.regions() if one.tag == tag]
    return found

def count(name):
    return ipcrc.stats(device)[f"{name}_bytes"]
"""


def test_a_region_leaves_the_device_and_returns_at_the_same_addresses(run, device):
    run(
        """
        outside = filled(1, device)
        with ipcrc.region("weights"):
            weights = [filled(number, device, nbytes) for number, nbytes in enumerate((4096, 6 * MIB, 20 * MIB))]
        view, address, before = weights[2][5:9], weights[2].data_ptr(), count("reserved")

        released = ipcrc.sleep("weights", device=device)
        assert released == before - count("reserved") == count("sleeping") >= 26 * MIB
        assert count("reserved") == outside.nbytes
        asleep = record("weights")
        assert (asleep.device, asleep.asleep, asleep["kept_awake_by"]) == (outside.device, True, [])
        assert asleep.nbytes == asleep.backup_bytes == count("backup") == 26 * MIB + 4096
        assert not record("default").asleep

        ipcrc.wake("weights", device=device)
        assert (count("reserved"), count("sleeping"), record("weights").asleep) == (before, 0, False)
        assert all(holds(weight, number) for number, weight in enumerate(weights))
        assert holds(view, 2) and weights[2].data_ptr() == address and holds(outside, 1)
        ipcrc.drop_backups()
        assert count("backup") == 0
        """,
        device=device,
    )


def test_regions_nest_and_are_for_one_thread(run, device):
    run(
        """
        made, inner = [], ipcrc.region("inner")
        with ipcrc.region("outer"):
            with inner, inner:
                made.append(filled(0, device, MIB))
                with ipcrc.region("default"):
                    made.append(filled(0, device, 2 * MIB))
            made.append(filled(0, device, 4 * MIB))
            thread = threading.Thread(target=lambda: made.append(filled(0, device, 8 * MIB)))
            thread.start(), thread.join()
            with pytest.raises(KeyError), inner:
                raise KeyError
            made.append(filled(0, device, 16 * MIB))
        made.append(filled(0, device, 32 * MIB))
        sizes = {one.tag: one.nbytes // MIB for one in ipcrc.regions()}
        assert sizes == {"inner": 1, "outer": 4 + 16, "default": 2 + 8 + 32}
        """,
        device=device,
    )


def test_a_region_decorates_only_what_runs_during_the_call(run):
    run(
        """
        import enum

        class Tag(str, enum.Enum):
            WEIGHTS = "weights"

        def generator(): yield
        async def coroutine(): pass
        async def stream(): yield

        for function in generator, coroutine, stream:
            with pytest.raises(TypeError, match="can't decorate"):
                ipcrc.region(Tag.WEIGHTS)(function)
        tensor = ipcrc.region(Tag.WEIGHTS)(filled)(1, "cpu")
        assert ipcrc.sleep("weights", device="cpu") == tensor.nbytes
        with pytest.raises(ipcrc.IpcError, match="asleep in region 'weights',"):
            ipcrc.share(tensor)
        """
    )


def test_what_was_made_to_be_kept_is_kept_unless_the_sleep_says_otherwise(run, device):
    run(
        """
        with ipcrc.region("mixed"):
            kept = filled(1, device)
        with ipcrc.region("mixed", keep=False):
            lost = filled(2, device)
        ipcrc.sleep(device=device, keep=False)
        assert count("backup") == count("reserved") == 0
        ipcrc.wake(device=device)
        kept.fill_(1), lost.fill_(2)

        ipcrc.sleep("mixed", device=device)
        assert record("mixed").nbytes == 2 * record("mixed").backup_bytes == 8 * MIB
        with pytest.raises(ValueError, match="'mixed' went to sleep with keep=False"):
            ipcrc.backup_of(lost)
        ipcrc.wake("mixed", device=device)
        lost.fill_(3)
        ipcrc.sleep("mixed", device=device, keep=True)
        ipcrc.wake("mixed", device=device)
        assert holds(kept, 1) and holds(lost, 3)
        """,
        device=device,
    )


def test_anything_may_be_done_while_asleep(run, device):
    run(
        """
        kept, freed = filled(1, device, 4096), filled(2, device, 8 * MIB)
        assert ipcrc.sleep(device=device) == 10 * MIB and ipcrc.sleep(device=device) == 0
        fresh = filled(3, device, 4096)
        del freed
        ipcrc.empty_cache(), ipcrc.drop_backups(), ipcrc.collect()
        assert holds(fresh, 3) and count("reserved") == count("sleeping") == 2 * MIB
        assert ipcrc.sleep(device=device) == 2 * MIB
        ipcrc.wake(device=device), ipcrc.wake(device=device)
        assert holds(kept, 1) and holds(fresh, 3) and count("reserved") == 4 * MIB
        """,
        device=device,
    )


def test_a_backup_is_a_tensor_whose_writes_wake_up(run, device):
    run(
        """
        whole = filled(1, device, 4096).view(32, 32)
        with pytest.raises(ValueError, match="is awake"):
            ipcrc.backup_of(whole)
        ipcrc.sleep(device=device)
        backup = ipcrc.backup_of(whole.t()[3])
        assert backup.device.type == "cpu" and backup.stride() == (32,) and holds(backup, 1)
        backup += 1
        ipcrc.wake(device=device)
        expected = torch.ones(32, 32, dtype=torch.int32).index_fill_(1, torch.tensor(3), 2)
        assert torch.equal(whole.cpu(), expected)

        backup.fill_(9)
        del backup
        ipcrc.sleep(device=device), ipcrc.wake(device=device)
        assert torch.equal(whole.cpu(), expected), "a write to an old backup must not wake up"
        """,
        device=device,
    )


@pytest.mark.no_standin("the hashing kernel")
def test_a_sleep_copies_only_what_has_changed(run, device):
    run(
        """
        def copied():
            before = count("backup_copied")
            ipcrc.sleep("weights", device=device), ipcrc.wake("weights", device=device)
            return count("backup_copied") - before

        with ipcrc.region("weights"):
            weights = filled(0, device, 8 * MIB + 4096)
        assert [copied(), copied()] == [weights.nbytes, 0]
        for place in 0, 1, 2, 3, 1023, 1024, 77777, MIB // 4 - 1, weights.numel() - 1:
            weights[place] = 1 << place % 31
            assert 0 < copied() <= MIB and weights[place] == 1 << place % 31, place
        """,
        device=device,
    )


def test_what_a_forked_child_shares_stays_awake(run):
    run(
        """
        inherited = filled(1, "cpu")
        go, done = os.pipe()
        if (child := os.fork()) == 0:
            os.read(go, 1), inherited.fill_(2), os._exit(0)
        later = filled(3, "cpu")
        assert ipcrc.sleep(device="cpu") == later.nbytes
        ipcrc.wake(device="cpu")
        os.write(done, b"x"), os.waitpid(child, 0)
        assert holds(inherited, 2) and ipcrc.sleep(device="cpu") == 8 * MIB
        """
    )


def test_a_forked_child_has_a_backup_only_if_it_may_have_a_tensor_on_it(run, device):
    run(
        """
        def in_child(number):
            if (child := os.fork()) == 0:
                os._exit(number())
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        def anonymous_shared_mappings():
            return open("/proc/self/maps").read().count("/dev/zero")

        tensor, before = filled(7, device), in_child(anonymous_shared_mappings)
        ipcrc.sleep(device=device)
        assert in_child(anonymous_shared_mappings) == before < anonymous_shared_mappings()
        backup = ipcrc.backup_of(tensor)
        assert in_child(lambda: int(backup[0])) == 7
        """,
        device=device,
    )


def test_ps_shows_what_is_asleep(spawn, device):
    sleeper = spawn()
    sleeper.run("tensor = filled(1, device); ipcrc.sleep(device=device)", device=device)
    (found,) = [record for record in _ps.processes() if record["pid"] == sleeper.pid]
    lines = [line.split(": ", 1)[1] for line in list(_ps.describe(found))[1:]]
    assert lines == ["asleep: 4 MiB", "backups in host memory: 4 MiB"]


def test_a_backup_that_cannot_fit_is_refused_with_everything_awake(run):
    run(
        """
        small = filled(1, "cpu")
        # As much as the machine has. Untouched, it takes no memory, but its backup would.
        huge = []
        for nbytes in 1024 * MIB, 16 * MIB:
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    huge.append(ipcrc.empty(nbytes, dtype=torch.uint8, device="cpu"))
        with pytest.raises(torch.OutOfMemoryError, match="The backup needs .* Nothing has been put to sleep"):
            ipcrc.sleep(device="cpu")
        assert holds(small, 1) and count("sleeping") == count("backup") == 0
        del huge
        assert ipcrc.sleep(device="cpu") > 0
        """,
        device="cpu",
    )


def test_threads_allocate_while_another_region_sleeps_and_wakes(run, device):
    run(
        """
        with ipcrc.region("weights"):
            weights = filled(7, device)
        stop, wrong = threading.Event(), []

        def work():
            for number in iter(lambda: int(not stop.is_set()), 0):
                if not holds(filled(number, device, 4096), number):
                    wrong.append(number)
                ipcrc.empty_cache()

        thread = threading.Thread(target=work)
        thread.start()
        for _ in range(10):
            ipcrc.sleep("weights", device=device), ipcrc.wake("weights", device=device)
        stop.set(), thread.join()
        assert holds(weights, 7) and not wrong
        """,
        device=device,
    )


def test_bad_input_names_the_cause_and_the_cure(spawn):
    peer = spawn()
    peer.run("ipcrc.region('weights')")
    calls = [
        "ipcrc.sleep('wieghts')",
        "ipcrc.wake(['weights'])",
        "ipcrc.region('')",
        "ipcrc.region('kv', keep='no')",
        "ipcrc.wake(timeout=-1)",
        "ipcrc.sleep(device='meta')",
        "ipcrc.backup_of(torch.ones(1))",
        "ipcrc.backup_of(torch.ones(1).to_sparse())",
    ]
    lines = []
    for call in calls:
        with pytest.raises((TypeError, ValueError)) as raised:
            peer.run(call)
        lines.append(f"{raised.typename}: {raised.value}")
    expecttest.assert_expected_inline(
        "\n".join(lines),
        """\
ValueError: there is no region 'wieghts'. This process has 'default', 'weights'. Allocate inside `with torch_ipcrc.region('wieghts'):` first.
TypeError: a region's tag is a string, and this is ['weights']. Give several as separate arguments.
ValueError: a tag has 1 to 255 characters, and this has 0.
TypeError: keep is True or False, and this is 'no'.
ValueError: timeout can't be negative or NaN, and this is -1.
ValueError: torch_ipcrc has no memory on meta. Use "cuda" or "cpu".
ValueError: this tensor is in no region of this process, so it never sleeps. Its memory is another allocator's, or has been freed.
TypeError: backup_of() takes a dense tensor with memory of its own. Give it the parts of this one, such as DTensor.to_local() or values().""",
    )


def test_any_text_is_a_tag_and_no_gpu_means_nothing_to_do(run):
    run(
        r"""
        tag = "poids \0 \udc80 重み"
        with ipcrc.region(tag):
            tensor = filled(1, "cpu")
        assert ipcrc.sleep() == 0 and not record(tag).asleep and not torch.cuda.is_initialized()
        assert ipcrc.sleep(tag, device="cpu") == 4 * MIB
        with pytest.raises(ipcrc.IpcError, match="重み"):
            ipcrc.share(tensor)
        """
    )


def test_a_lazily_conjugated_tensor_has_such_a_backup():
    with ipcrc.region("complex"):
        tensor = ipcrc.empty(2, dtype=torch.complex64, device="cpu").fill_(1 + 2j)
    ipcrc.sleep("complex", device="cpu")
    try:
        assert ipcrc.backup_of(tensor.conj()).tolist() == [1 - 2j] * 2
    finally:
        ipcrc.wake("complex", device="cpu")
        ipcrc.drop_backups()
