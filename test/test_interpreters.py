"""`run_python` behaves alike whether it forks its interpreter or starts a new one."""

import pytest
from interpreters import begins_with_torch
from peers import run_python


def test_a_fork_has_its_own_settings_output_and_exit():
    source = """
        import atexit, os, sys, torch
        assert __name__ == "__main__" and "torch_ipcrc" not in sys.modules
        atexit.register(print, os.environ.get("TORCH_IPCRC_LINGER"))
        raise ValueError("on purpose")
        """
    for settings, printed in ({"TORCH_IPCRC_LINGER": 3}, "3\n"), ({}, "None\n"):
        done = run_python(source, check=False, **settings)
        assert (done.returncode, done.stdout) == (1, printed)
        assert done.stderr.endswith("ValueError: on purpose\n")


def test_a_fork_that_a_signal_ends_is_a_failure():
    with pytest.raises(AssertionError):
        run_python("import os, torch; os.kill(os.getpid(), 9)")


def test_only_text_that_first_imports_torch_is_forked():
    assert begins_with_torch("import os\nfrom torch.nn import Linear")
    assert not begins_with_torch("import os; os.environ['A'] = '1'; import torch")
    assert not begins_with_torch("import numpy, torch")
    assert not begins_with_torch("import sys")
