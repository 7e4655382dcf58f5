"""A short chaos run. test/protocol/ interrupts the same code at every step."""

import runpy

import chaos
import chaos_publications
import pytest
from peers import ROOT


@pytest.mark.no_standin("kernels")
def test_no_wrong_byte_leak_or_hang_among_eight_processes(device):
    tally = chaos.run(operations=20_000 if device == "cpu" else 3000, kills=5, device=device)
    assert tally["kills"] == 5
    assert all(tally[what] > 0 for what in ("sends", "forwards", "opens", "stops"))


def test_no_half_update_leak_or_hang_among_the_members_of_a_publication(device):
    tally = chaos_publications.run(kills=12, device=device)
    assert tally["kills"] == 12
    assert all(tally[what] > 0 for what in ("reads", "writes", "sleeps", "attaches", "nights"))


def test_the_faults_that_these_tests_must_catch_still_apply():
    tool = runpy.run_path(str(ROOT / "tools/break_rules.py"))
    for fault in tool["FAULTS"].values():
        assert tool["broken_text"](fault) != (ROOT / "csrc/ipc" / fault.file).read_text()
