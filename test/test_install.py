"""What the import does to a process, and the ways to install."""

import pytest
import torch
from expecttest import assert_expected_inline
from peers import run_python

import torch_ipcrc as ipcrc
from torch_ipcrc import _settings

needs_cuda_build = pytest.mark.skipif(
    torch.version.cuda is None, reason="needs a CUDA build of torch"
)


def test_a_later_import_is_silent_and_starts_nothing():
    done = run_python(
        """
        import os, sys, torch
        def started():
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
        before = started()
        import torch_ipcrc
        assert started() == before
        assert not torch.cuda.is_initialized()
        assert "/dev/nvidia" not in open("/proc/self/maps").read()
        assert not {"torch._dynamo", "torch._inductor.ir", "torch.utils.cpp_extension"} & set(sys.modules)
        """
    )
    assert done.stdout + done.stderr == ""


@needs_cuda_build
@pytest.mark.parametrize(
    ("auto", "call"),
    [
        (1, "pass"),
        (0, "ipcrc.install()"),
        (0, "torch.cuda.memory.change_current_allocator(ipcrc.allocator())"),
    ],
)
def test_each_way_of_installing_installs(auto, call):
    run_python(
        f"""
        import torch, torch_ipcrc as ipcrc
        assert ipcrc.is_installed() == {auto}
        assert isinstance(ipcrc.allocator(), torch.cuda.memory.CUDAPluggableAllocator)
        {call}
        assert ipcrc.is_installed() and torch.cuda.get_allocator_backend() == "ipcrc"
        if torch.cuda.is_available():
            tensor = torch.empty(1024, device="cuda")
            assert ipcrc.stats("cuda")["allocated_bytes"] == 4096
            assert torch.accelerator.memory_allocated() == 4096
            assert ipcrc.pinned.is_installed()
        ipcrc.install()
        """,
        TORCH_IPCRC_AUTO_INSTALL=auto,
        PYTORCH_CUDA_ALLOC_CONF="backend:native",
    )


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU-only build of torch")
def test_a_cpu_only_torch_has_no_allocator_to_install():
    ipcrc.install()
    assert not ipcrc.is_installed()
    with pytest.raises(RuntimeError, match="built without CUDA"):
        ipcrc.allocator()
    with pytest.raises(RuntimeError, match="sees no CUDA GPU"):
        ipcrc.empty(1, device="cuda")


@pytest.mark.cuda
def test_an_import_after_cuda_warns_once_and_can_still_share():
    done = run_python(
        """
        import pytest, torch
        from torch.multiprocessing.reductions import reduce_tensor
        early = torch.ones(4, device="cuda")
        from peers import *
        ipcrc.install()
        assert not ipcrc.is_installed()
        with pytest.raises(ValueError, match="from another allocator"):
            ipcrc.share(early)
        assert not reduce_tensor(early)[1][7].startswith(b"\\x7fipc")

        # A recorded stream must hold a received block back, though stock would ignore it.
        ticket, side = ipcrc.share(filled(7, "cuda")), torch.cuda.Stream()
        received = ipcrc.receive(ticket)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            busy(1)
        received.record_stream(side)
        del received
        assert not ticket.wait_released(0) or side.query()
        assert ticket.wait_released(60) and side.query()
        torch.cuda.empty_cache()
        assert ipcrc.stats("cuda")["reserved_bytes"] == 0
        assert torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_allocated() > 0
        """
    )
    assert done.stderr.count("Import torch_ipcrc before the first CUDA call") == 1


def test_settings_are_parsed():
    given = {
        "TORCH_IPCRC_ALLOW_UIDS": "1, 2",
        "TORCH_IPCRC_LINGER": "0",
        "TORCH_IPCRC_MESSAGE_TTL": "",
        "OTHER": "x",
    }
    assert _settings.parse(given) == _settings.Settings(allow_uids=(1, 2), linger=0)


def test_a_bad_setting_is_an_error_that_names_it():
    lines = []
    for name, value in [
        ("LINGR", "1"),
        ("LINGER", "nan"),
        ("AUTO_INSTALL", "maybe"),
        ("ALLOW_UIDS", "root"),
        ("PINNED_IDLE_MB", "1G"),
    ]:
        with pytest.raises(ValueError) as raised:
            _settings.parse({f"TORCH_IPCRC_{name}": value})
        lines.append(str(raised.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
TORCH_IPCRC_LINGR is not a setting of torch_ipcrc. Unset it, or use one of TORCH_IPCRC_ALLOW_UIDS, TORCH_IPCRC_AUTO_INSTALL, TORCH_IPCRC_CUBLAS, TORCH_IPCRC_CXXFLAGS, TORCH_IPCRC_DIR, TORCH_IPCRC_ENABLE, TORCH_IPCRC_FIXED_SEGMENTS, TORCH_IPCRC_LINGER, TORCH_IPCRC_MEMORY, TORCH_IPCRC_MEMORY_SAVER, TORCH_IPCRC_MESSAGE_TTL, TORCH_IPCRC_PINNED, TORCH_IPCRC_PINNED_IDLE_MB, TORCH_IPCRC_POLL_STREAMS, TORCH_IPCRC_STREAM_TIMEOUT.
TORCH_IPCRC_LINGER='nan' is not valid. Give a number of seconds, 0 or more.
TORCH_IPCRC_AUTO_INSTALL='maybe' is not valid. Give 1, true, on or yes, or else 0, false, off or no.
TORCH_IPCRC_ALLOW_UIDS='root' is not valid. Give numeric user ids with commas between them.
TORCH_IPCRC_PINNED_IDLE_MB='1G' is not valid. Give a whole number of MiB, 0 or more.""",
    )
    assert lines[0] in run_python("import torch_ipcrc", check=False, TORCH_IPCRC_LINGR=1).stderr


def test_settings_are_understood_as_people_type_them(monkeypatch, tmp_path):
    for text in "1", "true", "True", "ON", "yes", "Y", " on\r", '"true"':
        assert _settings.parse({"TORCH_IPCRC_ENABLE": text}).enable is True
    for text in "0", "false", "False", "OFF", "No", "n", "'0'":
        assert _settings.parse({"TORCH_IPCRC_PINNED": text}).pinned is False
    for text in "1,2", "1 2", "1; 2,", '"1, 2"':
        assert _settings.parse({"TORCH_IPCRC_ALLOW_UIDS": text}).allow_uids == (1, 2)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert _settings.parse({"TORCH_IPCRC_DIR": "~"}).dir == str(tmp_path)
