"""A torch that we have not tried, faked by changing this one before the package is imported."""

import sys
import textwrap

import pytest
import torch
from peers import python_environment, run_command, run_python

from torch_ipcrc import _build
from torch_ipcrc._build import _cache
from torch_ipcrc._compat import _versions

PREAMBLE = """
import os, pickle, sys, warnings
from concurrent.futures import process
from multiprocessing import get_context, pool, queues, util
from multiprocessing.reduction import ForkingPickler

import pytest, torch
from torch.multiprocessing import reductions
import _torch_ipcrc_entry as entry

def state():
    owners = torch.UntypedStorage, queues.Queue, pool.Pool, process._WorkItem
    return (
        [dict(vars(owner)) for owner in (*owners, reductions, reductions.shared_cache)],
        [getattr(reductions, name).__code__ for name in ("reduce_tensor", "rebuild_cuda_tensor")],
        dict(ForkingPickler._extra_reducers),
        list(util._finalizer_registry),
        hasattr(torch.ops.ipcrc, "share"),
        os.environ.get("NCCL_GRAPH_REGISTER"),
        torch.version.cuda and torch.cuda.get_allocator_backend(),
    )

def check_sharing():
    import torch_ipcrc as ipcrc
    assert ipcrc.is_installed() == bool(torch.version.cuda)
    tensor, queue = ipcrc.empty(4, device="cpu").fill_(7), get_context("fork").Queue()
    queue.put(tensor)
    for got in ipcrc.receive(ipcrc.share(tensor)), queue.get(timeout=60):
        assert got.data_ptr() == tensor.data_ptr() and got.tolist() == [7] * 4
"""
ON_STOCK = "this process runs on stock PyTorch"


def future(*sources, **environment):
    """Returns what the program wrote to stderr. The variables are set after ``import torch``."""
    variables = {name: str(value) for name, value in environment.items()}
    parts = PREAMBLE, f"os.environ.update({variables!r})", *sources
    return run_python("\n".join(map(textwrap.dedent, parts))).stderr


@pytest.mark.parametrize(
    ("version", "tried"),
    [("2.11.0+cu130", True), ("2.16.1", True), ("2.16.0.dev20260901+cpu", False), ("3.0.0", False)],
)
def test_only_a_release_in_the_range_counts_as_tried(monkeypatch, version, tried):
    monkeypatch.setattr(torch, "__version__", version)
    assert _versions.is_tried() == tried


def failing_cpp_check(subject):
    """Source text. The package gets the same library when it loads it, and so this result."""
    return f"""
        import importlib.util
        spec = importlib.util.spec_from_file_location(
            "torch_ipcrc_native", {str(_build.find(_build.source_folder()))!r}
        )
        spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
        native.fail_compat_check({subject!r}, "it has moved")
        """


def test_an_untried_version_is_used_and_only_a_loss_is_reported(monkeypatch, tmp_path):
    compiled = _build.find(_build.source_folder())
    fail = failing_cpp_check("how a tensor is built on a storage")
    monkeypatch.setattr(torch, "__version__", "3.1.0a0+git123")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    library = _cache.library_for(_build.source_folder())
    library.parent.mkdir(parents=True)
    library.symlink_to(compiled)
    source = f"""
        torch.__version__ = {torch.__version__!r}
        entry.load()
        assert "torch_ipcrc" in sys.modules
        check_sharing()
        """
    environment = {"TORCH_IPCRC_ENABLE": 1, "TORCH_EXTENSIONS_DIR": tmp_path}
    assert future(source, **environment) == ""
    said = future(fail, source, **environment)
    assert said.count("torch_ipcrc: ") == 1 and "(it has moved), so received tensors" in said


FATAL = {
    "an old torch": ("torch.__version__ = '2.10.0'", "needs torch 2.11 or later"),
    "a removed method": ("del torch.TypedStorage._release_ipc_counter", "_release_ipc_counter"),
    "another argument": (
        "exec('def rebuild_cuda_tensor(tensor_cls, extra): pass', vars(reductions))",
        "rebuild_cuda_tensor takes .tensor_cls, extra.",
    ),
    "a shorter tuple": (
        "exec('def reduce_tensor(tensor): a, b = tensor._share_cuda_()', vars(reductions))",
        "does not take 8 items",
    ),
    "a bad setting": ("os.environ['TORCH_IPCRC_LINGER'] = 'soon'", "'soon' is not valid"),
    "a fault that no check foresaw": (
        """
        stock_fake = torch.library.register_fake
        def register_fake(name, *args, **kwargs):
            assert "window" not in name, "something new"
            return stock_fake(name, *args, **kwargs)
        torch.library.register_fake = register_fake
        """,
        "something new",
    ),
}


def check_falls_back(change, cause, **environment):
    source = f"""
        before = state()
        warnings.simplefilter("error")
        entry.load()
        assert "torch_ipcrc" not in sys.modules and state() == before
        warnings.simplefilter("ignore")
        with pytest.raises(Exception, match={cause!r}):
            import torch_ipcrc
        assert state() == before
        """
    said = future(change, source, TORCH_IPCRC_ENABLE=1, **environment)
    assert said.count(ON_STOCK) == 1
    return said


@pytest.mark.parametrize("fault", FATAL)
def test_the_switch_leaves_the_program_on_stock_and_an_import_says_why(fault):
    check_falls_back(*FATAL[fault])


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_an_allocator_that_cannot_be_installed_takes_the_patches_with_it():
    change = failing_cpp_check("how a CUDA allocator is put in charge")
    check_falls_back(change, "it has moved")


def test_an_import_works_after_the_cause_of_a_fall_back_is_cured():
    source = """
        entry.load()
        assert "torch_ipcrc" not in sys.modules
        torch.library.register_fake = stock_fake
        check_sharing()
        assert int(torch.ops.ipcrc.ref_count(torch.ones(1))) == 1
        """
    future(FATAL["a fault that no check foresaw"][0], source, TORCH_IPCRC_ENABLE=1)


def test_import_torch_succeeds_under_w_error_and_a_job_compiles_once(tmp_path):
    points = tmp_path / "torch_ipcrc-0.dist-info/entry_points.txt"
    points.parent.mkdir()
    points.write_text("[torch.backends]\ntorch_ipcrc = _torch_ipcrc_entry:load\n")
    points.with_name("METADATA").write_text("Name: torch_ipcrc\nVersion: 0\n")
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\n[ $# -le 1 ] && exec c++ "$@"\necho "error: no such"; exit 1')
    compiler.chmod(0o755)
    source = """if 1:
        import torch
        try:
            import torch_ipcrc
        except ImportError as error:
            print(error)
        """
    command = [
        sys.executable,
        "-W",
        "error",
        "-W",
        "ignore:Failed to initialize NumPy",
        "-c",
        source,
    ]
    environment = {"CXX": compiler, "TORCH_EXTENSIONS_DIR": tmp_path, "TORCH_IPCRC_ENABLE": 1}
    environment["PYTHONPATH"] = f"{tmp_path}:{python_environment()['PYTHONPATH']}"
    for compiles in 1, 0:
        done = run_command(command, **environment)
        assert done.stderr.count("compiling for") == compiles
        assert ON_STOCK in done.stderr and "error: no such" in done.stderr
        assert "did not compile" in done.stdout and "error: no such" in done.stdout


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_a_filter_does_not_turn_our_warning_into_a_fall_back():
    source = "warnings.simplefilter('error'); entry.load(); assert 'torch_ipcrc' in sys.modules"
    said = future(source, TORCH_IPCRC_ENABLE=1, NCCL_GRAPH_REGISTER=1)
    assert "is changed to 0" in said and ON_STOCK not in said


def test_the_entry_point_survives_a_torch_without_the_method_that_it_watches():
    assert future("torch.UntypedStorage = type('Storage', (), {}); entry.load()") == ""


# The change, what uses the feature, and what is said once on stderr.
DISPENSABLE = {
    "reduce_tensor": (
        """
        code = reductions.reduce_tensor.__code__
        names = ("value", *code.co_varnames[1:])
        reductions.reduce_tensor.__code__ = code = code.replace(co_varnames=names)
        """,
        "assert reductions.reduce_tensor.__code__ is code",
        "stock calls send more slowly",
    ),
    "cache": (
        "exec('def storage_from_cache(cls, key): pass', vars(reductions))",
        "assert 'get' not in vars(reductions.shared_cache)",
        "storage that was resized",
    ),
    "lazy bits": (
        "del torch._C._set_neg",
        """
        for _ in range(2):
            assert not pickle.loads(ForkingPickler.dumps(torch.tensor([2j]).conj())).is_conj()
        """,
        "loses its lazy conjugation",
    ),
    "queue": (
        "start = queues.Queue._start_thread = lambda self, x=0, f=queues.Queue._start_thread: f(self)",
        "assert queues.Queue._start_thread is start",
        "what a queue sends",
    ),
    "pool": (
        "del pool.Pool._map_async; init = pool.Pool.__init__",
        "assert pool.Pool.__init__ is init",
        "what a pool sends",
    ),
    "executor": (
        "process._WorkItem.__init__ = init = lambda self, future, task: None",
        "assert process._WorkItem.__init__ is init",
        "what an executor sends",
    ),
    "use count": (
        "torch._C._storage_Use_Count = lambda _: 1",
        """
        from torch_ipcrc._compat import _storages
        assert not _storages.has_no_tensor(torch.ones(1).untyped_storage())
        """,
        "closing a window may wait",
    ),
}


@pytest.mark.parametrize("feature", DISPENSABLE)
def test_a_failed_check_switches_off_its_own_feature_and_says_what_is_lost(feature):
    change, use, loss = DISPENSABLE[feature]
    said = future(change, "warnings.simplefilter('error', RuntimeWarning); check_sharing()", use)
    assert said.count("torch_ipcrc: ") == 1 and loss in said


# The change, the call that must then raise, and what its error says.
ASKED_FOR = {
    "quantized": (
        "del torch._empty_per_channel_affine_quantized",
        "ipcrc.share(torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8))",
        "tickets can't carry",
    ),
    "effects": (
        "del torch.library.Library._register_effectful_op",
        """
        assert int(torch.ops.ipcrc.ref_count(torch.ones(1))) == 1
        torch.ops.ipcrc.ref_count(torch.ones(1, device="meta"))
        """,
        "runs only outside torch.compile",
    ),
    "KVTensor": (
        "torch.Tensor._make_wrapper_subclass = None",
        "ipcrc.KVTensor(os.environ['FOLDER'], (4, 4))",
        "there is no KVTensor",
    ),
}


@pytest.mark.parametrize("feature", ASKED_FOR)
def test_a_call_that_needs_a_changed_name_says_so_and_the_rest_works(tmp_path, feature):
    change, call, loss = ASKED_FOR[feature]
    source = f"""
        import textwrap, torch_ipcrc as ipcrc
        with pytest.raises(RuntimeError, match={loss!r}):
            exec(textwrap.dedent({call!r}))
        check_sharing()
        """
    assert "torch_ipcrc: " not in future(change, source, FOLDER=tmp_path / "table")
    assert not (tmp_path / "table").exists()


def test_a_released_versions_message_names_a_function_that_is_still_there():
    future(
        """
        names = b"_reducers\\nrebuild", b"_stock_calls\\nrebuild_storage"
        for name in names:
            message = b"ctorch_ipcrc." + name + b"\\n."
            assert pickle.dumps(pickle.loads(message), 0).startswith(message[:-1])
        """
    )
