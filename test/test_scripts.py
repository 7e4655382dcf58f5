"""The shell scripts of tools/, where a mistake would let a failure pass."""

import pytest
from peers import ROOT, run_command


def test_a_failure_in_the_background_fails_the_script_once_every_job_has_ended():
    script = """
        set -euo pipefail
        source tools/environment.sh
        fails_midway() { false; echo "went on"; }
        succeeds_late() { sleep 0.1; echo "ended"; }
        start fails_midway
        start succeeds_late
        finish
        echo "passed"
        """
    done = run_command(["bash", "-c", script], check=False, cwd=ROOT)
    assert (done.returncode, done.stdout) == (1, "ended\n")


@pytest.mark.parametrize("arguments", [[], ["latest"], ["2"], ["--fast", "2.13"]], ids=str)
def test_bad_arguments_to_test_with_torch_get_its_usage(arguments):
    done = run_command([ROOT / "tools/test_with_torch", *arguments], check=False)
    assert done.returncode == 2 and done.stderr.startswith("usage: ")
