"""Programs that are written for torch_memory_saver run on our regions, with the real package."""

import importlib.util
import os
import subprocess
import textwrap
from pathlib import Path

import interpreters
import pytest
import torch
from peers import COMMAND_PATIENCE_S, python_command, python_environment, run_python
from test_cuda_like_stock import HOOK

from torch_ipcrc._build import _toolchain

PACKAGE = importlib.util.find_spec("torch_memory_saver")
IS_RECENT = PACKAGE and any(
    "retain_cpu_backup" in path.read_text() for path in Path(PACKAGE.origin).parent.glob("*.py")
)
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not IS_RECENT, reason="needs torch_memory_saver 0.0.10 or later"),
]

HELPERS = """
import ctypes, os, sys, threading, torch
from peers import MIB, holds

def full(value, nbytes=4 * MIB, device="cuda"):
    return torch.empty(nbytes // 4, dtype=torch.int32, device=device).fill_(value)

def asleep():
    return {one.tag for one in ipcrc.regions() if one.asleep and one.nbytes}

def is_mapped(address):
    import libcuda
    start, size = (ctypes.byref(ctypes.c_uint64()) for _ in range(2))
    return libcuda.result_of("cuMemGetAddressRange_v2", start, size, address) == 0
"""
PREAMBLE = (
    HELPERS
    + """
import pytest
from torch_memory_saver import torch_memory_saver as saver
saver.hook_mode = "torch"
"""
)


def preload_environment(*behind):
    major = torch.version.cuda.split(".")[0]
    name = f"torch_memory_saver_hook_mode_preload_cu{major}.abi3.so"
    libraries = [Path(PACKAGE.origin).parent.with_name(name), *behind, os.getenv("LD_PRELOAD")]
    folders = [Path(_toolchain.cuda_runtime_library()).parent, os.getenv("LD_LIBRARY_PATH")]
    return {
        "LD_PRELOAD": ":".join(map(str, filter(None, libraries))),
        "LD_LIBRARY_PATH": ":".join(map(str, filter(None, folders))),
    }


def run_preloaded(source, **variables):
    """Returns its stderr. The library reads its variables late, so all can fork one interpreter."""
    prologue = f"import os; os.environ.update({variables!r})\nimport torch_ipcrc as ipcrc\n"
    command = python_command(prologue + HELPERS + textwrap.dedent(source))
    environment = python_environment(**preload_environment())
    done = interpreters.run_in_fork(command, environment, COMMAND_PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_pause_takes_its_tags_and_leaves_all_else(run):
    run(
        """
        outside = full(1)
        saver.pause()
        with saver.region(tag="weights", enable_cpu_backup=True):
            weights = full(2)
            with saver.region():
                untagged = full(3)
            with saver.disable():
                exempt = full(4)
            more_weights = full(5)
        with saver.region(tag="x" * 300):
            long = full(6)
        with ipcrc.region("ours"):
            ours = full(7)
        saver.pause("unknown")
        saver.pause("default")
        assert asleep() == {"torch_memory_saver"}
        saver.pause()
        assert len(asleep()) == 3 and "weights" in asleep()
        assert holds(outside, 1) and holds(exempt, 4) and holds(ours, 7)
        saver.resume("weights")
        assert holds(weights, 2) and holds(more_weights, 5) and len(asleep()) == 2
        saver.resume()
        assert not asleep() and holds(untagged.fill_(8), 8)
        """
    )


def test_a_regions_tensor_can_be_sent(spawn):
    owner, holder = spawn(), spawn()
    owner.run(PREAMBLE + "with saver.region(tag='weights'): weights = full(2)")
    holder.run(
        "assert holds(weights, 2); weights.fill_(3); finish('cuda')", weights=owner.get("weights")
    )
    assert owner.get("holds(weights, 3)")


def test_a_resume_without_memory_can_be_tried_again(run):
    run(
        """
        with saver.region(enable_cpu_backup=True):
            weights = full(2, 64 * MIB)
        saver.pause()
        torch.cuda.set_per_process_memory_fraction(32 * MIB / torch.cuda.mem_get_info()[1])
        with pytest.raises(torch.OutOfMemoryError):
            saver.resume()
        torch.cuda.set_per_process_memory_fraction(1.0)
        saver.resume()
        assert holds(weights, 2)
        """
    )


def test_a_backup_can_be_read_until_a_resume_that_does_not_retain_it(run):
    run(
        """
        with saver.region(enable_cpu_backup=True, cpu_backup_backend="mmap"):
            weights = full(2)
        with saver.region():
            cache = full(3)
        assert saver.get_cpu_backup(weights) is None and saver.get_cpu_backup(full(1)) is None
        saver.pause()
        saver.get_cpu_backup(weights).fill_(9)
        saver.get_cpu_backup(weights[1:], zero_copy=True).add_(2)
        with pytest.raises(ValueError, match="keep=False"):
            saver.get_cpu_backup(cache)
        saver.retain_cpu_backup = True
        saver.resume()
        assert holds(weights[:1], 2) and holds(weights[1:], 4)
        weights.fill_(5)
        assert holds(saver.get_cpu_backup(weights[1:]), 4)
        saver.retain_cpu_backup = False
        saver.pause()
        saver.resume()
        assert saver.get_cpu_backup(weights) is None and ipcrc.stats()["backup_bytes"] == 0
        assert holds(weights, 5)
        """
    )


def test_a_backward_pass_is_outside_the_region_as_in_the_real_package(run):
    run(
        """
        made = []

        class Allocates(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, grad: (made.append(full(7)), grad)[1])

        x = torch.zeros((), device="cuda", requires_grad=True)
        with ipcrc.region("outer"), saver.region(tag="inner"):
            Allocates.apply(x).backward()
        saver.pause()
        assert holds(made[0], 7)
        assert {one.tag: one.nbytes for one in ipcrc.regions()}["outer"] >= 4 * MIB
        """
    )


@pytest.mark.standin
def test_only_regions_leave_the_margin_free(run):
    run(
        """
        saver.memory_margin_bytes = torch.cuda.mem_get_info()[0] - 100 * MIB
        with saver.region():
            first = full(1, 64 * MIB)
            with pytest.raises(torch.OutOfMemoryError, match="memory_margin_bytes keeps"):
                full(1, 64 * MIB)
            with saver.disable():
                full(1, 64 * MIB)
        full(1, 64 * MIB)
        """
    )


DISK = """
    saver.set_disk_backup_dir(folder)
    with saver.region(tag="disk", enable_disk_backup=True):
        spilled = full(2)
        with saver.region(tag="nested", enable_cpu_backup=True):
            nested = full(3)
    with saver.region(tag="host", enable_cpu_backup=True):
        kept = full(4)
    saver.pause()
    assert asleep() == {"host"} and len(os.listdir(folder)) == 1
    assert saver.get_cpu_backup(spilled) is None and holds(saver.get_cpu_backup(nested), 3)
    saver.resume()
    assert holds(spilled, 2) and holds(nested, 3) and holds(kept, 4)
    """


def test_disk_backup_goes_to_the_real_package_in_torch_mode(run, tmp_path):
    run(DISK, folder=str(tmp_path))


def test_the_package_may_be_imported_and_set_up_first():
    run_python(
        """
        import torch
        from torch_memory_saver import torch_memory_saver as saver
        saver.hook_mode = "torch"
        saver.retain_cpu_backup = True
        import torch_ipcrc as ipcrc
        with saver.region(tag="weights"):
            weights = torch.empty(4, device="cuda")
        assert [one.tag for one in ipcrc.regions()] == ["weights"]
        """
    )


def test_nothing_is_imported_for_a_program_that_does_not_use_it(spawn):
    assert not spawn().get("[name for name in sys.modules if name.endswith('memory_saver')]")


def test_an_unknown_interface_is_left_alone_and_that_is_said():
    done = run_python(
        """
        import torch
        from torch_memory_saver import entrypoint
        entrypoint._TorchMemorySaverImpl.pause = lambda self, tag: None
        before = entrypoint.TorchMemorySaver._ensure_initialized
        import torch_ipcrc
        assert entrypoint.TorchMemorySaver._ensure_initialized is before
        """
    )
    assert "torch_memory_saver keeps its own regions, because its interface" in done.stderr


def test_disk_backup_goes_to_the_real_package_in_preload_mode(tmp_path):
    start = f"from torch_memory_saver import torch_memory_saver as saver; folder = '{tmp_path}'\n"
    run_preloaded(start + textwrap.dedent(DISK))


def test_a_graph_and_the_programs_own_cuda_malloc_pause_with_their_tag():
    stderr = run_preloaded(
        """
        outside = full(1)
        from torch_memory_saver import torch_memory_saver as saver
        graph, raw = torch.cuda.CUDAGraph(), ctypes.c_void_p()
        with saver.cuda_graph(graph, tag="graph"):
            result = full(2)
        with saver.region(tag="graph"):
            assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(raw), ctypes.c_size_t(MIB)) == 0
        saver.pause("graph")
        assert asleep() == {"graph"} and holds(outside, 1) and not is_mapped(raw.value)
        saver.resume("graph")
        graph.replay()
        assert holds(result, 2) and is_mapped(raw.value)
        """
    )
    assert "torch_ipcrc:" not in stderr


ONE_POOL = """
    from torch_memory_saver import torch_memory_saver as saver
    where = {"pool": torch.cuda.graph_pool_handle(), "stream": torch.cuda.Stream()}
    graphs = []

    def capture(tag=None, **options):
        graphs.append(torch.cuda.CUDAGraph())
        if tag is None:
            return torch.cuda.graph(graphs[-1], **where)
        return saver.cuda_graph(graphs[-1], tag=tag, **where, **options)
    """


@pytest.mark.parametrize(("first", "second", "is_full"), [(None, "a", False), ("a", None, True)])
def test_a_graph_reuses_what_its_pool_has_under_another_tag(first, second, is_full):
    source = f"""
    if {is_full}:
        torch.cuda.set_per_process_memory_fraction(300 * MIB / torch.cuda.mem_get_info()[1])
    with capture({first!r}):
        full(0, 256 * MIB)
    with capture({second!r}):
        result = full(3, 200 * MIB)
    assert torch.cuda.memory_reserved() < 300 * MIB
    saver.pause(), saver.resume(), graphs[-1].replay()
    assert holds(result.cpu(), 3)
    """
    run_preloaded(ONE_POOL + source)


def test_while_there_is_room_no_graph_is_paused_with_another_tag():
    source = """
    with capture("lost"):
        full(0, 16 * MIB), full(0, 16 * MIB)
    with capture("kept", enable_cpu_backup=True):
        kept = full(7, 24 * MIB)
    with capture():
        plain = full(8, 24 * MIB)
    with capture("lost"), ipcrc.region("own"):
        set_interesting = saver._impl._binary_wrapper.cdll.tms_set_interesting_region
        set_interesting(False), set_interesting(True)
        own = full(9)
    [graph.replay() for graph in graphs], saver.pause()
    assert holds(plain, 8) and holds(own, 9)
    saver.resume()
    assert holds(kept, 7)
    """
    run_preloaded(ONE_POOL + source)


@pytest.mark.parametrize("late", [False, True])
def test_cuda_may_start_outside_the_region_of_the_whole_process(late):
    run_preloaded(
        """
        os.environ["TMS_INIT_ENABLE"] = "1"
        from torch_memory_saver import torch_memory_saver as saver
        with saver.disable():
            outside = full(7)
            saver.pause()
            assert is_mapped(outside.data_ptr()) and holds(outside, 7)
            del outside
        """,
        TMS_INIT_ENABLE="0" if late else "1",
    )


def test_a_region_of_ours_goes_on_after_a_disable_inside_it():
    run_preloaded(
        """
        from torch_memory_saver import torch_memory_saver as saver
        with saver.region("kv"), ipcrc.region("own"):
            with saver.disable():
                pass
            own = full(7)
        with saver.region("kv"):
            with saver.disable():
                outside = full(8)
            cache = full(9)
        saver.pause()
        assert not is_mapped(cache.data_ptr()) and holds(own, 7) and holds(outside, 8)
        """
    )


def test_its_variables_may_be_set_until_cuda_starts():
    run_preloaded(
        """
        os.environ.update(TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="1")
        from torch_memory_saver import torch_memory_saver as saver
        weights = full(1)
        saver.pause()
        assert not is_mapped(weights.data_ptr())
        saver.resume()
        assert holds(weights, 1)
        """
    )


def test_the_whole_process_is_a_region_but_for_what_it_exempts():
    run_preloaded(
        """
        weights, of_thread = full(1), []
        from torch_memory_saver import torch_memory_saver as saver
        with saver.region(tag="grad_buffer"):
            grads = full(2)
        library = saver._impl._binary_wrapper.cdll
        library.tms_set_interesting_region(False)
        exempt = full(3)
        thread = threading.Thread(target=lambda: of_thread.append(full(4)))
        thread.start(), thread.join()
        library.tms_set_interesting_region(True)
        later = full(5)
        product = torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")

        saver.pause()
        assert asleep() == {"torch_memory_saver", "grad_buffer"} and holds(exempt.cpu(), 3)
        assert holds(saver.get_cpu_backup(of_thread[0]), 4) and holds(saver.get_cpu_backup(later), 5)
        reserved = torch.cuda.memory_reserved()
        assert reserved == exempt.nbytes
        with saver.disable():
            assert holds(full(6, 64 * MIB), 6)
        assert torch.cuda.memory_reserved() == reserved
        saver.resume("default")
        assert asleep() == {"grad_buffer"} and holds(weights, 1)
        """,
        TMS_INIT_ENABLE="1",
        TMS_INIT_ENABLE_CPU_BACKUP="1",
    )


IS_CLASSIC = """
    from libcuda import result_of
    from torch_memory_saver import torch_memory_saver as saver

    def is_classic(tensor):
        handle, address = ctypes.create_string_buffer(64), ctypes.c_uint64(tensor.data_ptr())
        return result_of("cuIpcGetMemHandle", handle, address) == 0
    """


@pytest.mark.parametrize("whole_process", "01")
def test_classic_memory_that_is_made_inside_its_regions_is_not_paused(whole_process):
    source = """
    with saver.region(), ipcrc.region("buffers", memory="classic"):
        buffer = full(1)
        assert saver._impl._binary_wrapper.cdll.tms_get_interesting_region()
    saver.pause()
    assert is_mapped(buffer.data_ptr()) and is_classic(buffer) and holds(buffer, 1)
    """
    run_preloaded(IS_CLASSIC + source, TMS_INIT_ENABLE=whole_process)


def test_what_the_whole_process_exempts_goes_where_it_would_without_the_package():
    source = """
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    weights = full(1)
    saver.pause()
    with saver.disable():
        assert is_classic(full(2))
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        assert not is_classic(full(2))
    with ipcrc.region("ours"), saver.disable():
        ours = full(3)
        assert {one.tag: one.nbytes for one in ipcrc.regions()}["ours"] == 4 * MIB
    assert asleep() == {"torch_memory_saver"}
    saver.resume()
    assert holds(weights, 1)
    """
    run_preloaded(IS_CLASSIC + source, TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="1")


@pytest.mark.parametrize(
    "variables",
    [
        {"TORCH_IPCRC_MEMORY_SAVER": "0"},
        {"TORCH_IPCRC_FIXED_SEGMENTS": "1"},
        {"TMS_INIT_ENABLE": "1", "TMS_INIT_ENABLE_DISK_BACKUP": "1"},
    ],
    ids=["setting", "fixed_segments", "whole_process_on_disk"],
)
def test_everything_is_left_to_the_real_package(variables):
    source = """
        torch.cuda.synchronize()
        from torch_memory_saver import torch_memory_saver as saver
        with saver.region(enable_cpu_backup=True):
            weights = full(2)
        saver.pause()
        assert not (ipcrc.is_installed() or ipcrc.regions() or is_mapped(weights.data_ptr()))
        saver.resume()
        assert holds(weights, 2)
        """
    assert "takes over cudaMalloc" in run_preloaded(source, **variables)


def test_its_own_import_of_torch_may_be_what_imports_us(tmp_path):
    (folder := tmp_path / "entry-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: entry\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[torch.backends]\nentry = _torch_ipcrc_entry:load\n")
    run_python(
        f"""
        import sys
        sys.path.append("{tmp_path}")
        from torch_memory_saver import torch_memory_saver as saver
        ipcrc, torch = sys.modules["torch_ipcrc"], sys.modules["torch"]
        with saver.region(tag="weights"):
            weights = torch.empty(4, device="cuda")
        assert [one.tag for one in ipcrc.regions()] == ["weights"]
        """,
        TORCH_IPCRC_ENABLE=1,
        **preload_environment(),
    )


def test_another_hook_behind_its_library_keeps_the_stock_allocator(tmp_path):
    hook = tmp_path / "hook.so"
    command = ["cc", "-shared", "-fPIC", '-DRUNTIME=""', "-xc", "-", "-o", hook, "-ldl"]
    subprocess.run(command, input=HOOK, text=True, check=True)
    source = "import torch, torch_ipcrc; torch.cuda.init(); assert not torch_ipcrc.is_installed()"
    assert f"{hook} takes over cudaMalloc" in run_python(source, **preload_environment(hook)).stderr
