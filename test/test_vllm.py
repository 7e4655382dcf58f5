"""The vLLM plug-in. The tests of the real classes need vLLM: see tools/test_with_vllm."""

import importlib.util
import textwrap

import pytest
import vllms
from peers import Peer, run_python

pytestmark = pytest.mark.cuda

PREAMBLE = """
import contextlib, gc, inspect, pickle, types
from unittest import mock
import pytest, vllms, _torch_ipcrc_entry

def sizes():
    return {one.tag: one.nbytes for one in ipcrc.regions() if one.nbytes}

def asleep():
    return {one.tag for one in ipcrc.regions() if one.asleep and one.nbytes}

def plugged_in():
    _torch_ipcrc_entry.load_for_vllm()
    from vllm.device_allocator.cumem import CuMemAllocator
    return CuMemAllocator.get_instance()

def pooled(tag, value, nbytes=4 * MIB):
    with allocator.use_memory_pool(tag):
        return filled(value, "cuda", nbytes)
"""


class Engine:
    """A process with the plug-in loaded. Each test's names are local to it."""

    def __init__(self, importing):
        self.peer = Peer()
        self.peer.run(f"{PREAMBLE}\n{importing}\nallocator = plugged_in()")

    def __call__(self, source):
        body = textwrap.indent(textwrap.dedent(source), "    ")
        try:
            self.peer.run(f"def test():\n{body}\ntest()")
        finally:
            self.peer.run("allocator.wake_up(); gc.collect(); torch.cuda.empty_cache()")

    def needs(self, condition, what):
        if not self.peer.get(f"bool({condition})"):
            pytest.skip(f"this vLLM has no {what}")


@pytest.fixture(scope="module")
def sketch(tmp_path_factory):
    folder = vllms.write_sketch(tmp_path_factory.mktemp("sketch"))
    engine = Engine(f"sys.path.insert(0, {folder!r})")
    yield engine
    engine.peer.kill()


@pytest.fixture(scope="module")
def has_vllm():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM, which tools/test_with_vllm fetches")


@pytest.fixture(scope="module")
def real(has_vllm):
    engine = Engine("vllms.import_real()")
    engine.peer.run("import vllm.v1.worker.gpu_worker")
    yield engine
    engine.peer.kill()


@pytest.fixture(params=["sketch", "real"])
def engine(request):
    return request.getfixturevalue(request.param)


def test_level_1_keeps_the_weights_and_wakes_in_two_steps(engine):
    engine(
        """
        weights, cache, other = pooled("weights", 1), pooled("kv_cache", 2), filled(3, "cuda")
        assert allocator.get_current_usage() == 8 * MIB
        reserved = torch.cuda.memory_reserved()
        allocator.sleep(offload_tags=("weights",))
        assert torch.cuda.memory_reserved() <= reserved - 8 * MIB and holds(other, 3)
        assert holds(ipcrc.backup_of(weights), 1) and allocator.get_current_usage() == 8 * MIB
        allocator.wake_up(["weights", "no such tag"])
        assert holds(weights, 1) and asleep() == {"vllm.kv_cache"}
        allocator.wake_up(["kv_cache"])
        assert not holds(cache, 2) and holds(cache.fill_(4), 4)
        """
    )


def test_level_2_copies_nothing(engine):
    engine(
        """
        weights, copied = pooled("weights", 5), ipcrc.stats()["backup_copied_bytes"]
        allocator.sleep(offload_tags=())
        assert asleep() == {"vllm.weights"} and ipcrc.stats()["backup_copied_bytes"] == copied
        allocator.wake_up()
        assert not holds(weights, 5)
        """
    )


def test_the_programs_own_memory_stays_awake_whatever_its_tag(engine):
    engine(
        """
        with ipcrc.region("weights"):
            own = filled(1, "cuda")
        plain, untagged = filled(2, "cuda"), pooled(None, 3)
        allocator.sleep()
        assert asleep() == {"vllm.default"} and holds(own, 1) and holds(plain, 2)
        allocator.wake_up()
        assert holds(untagged, 3)
        """
    )


def test_sleeping_before_anything_is_loaded_does_nothing(run, tmp_path):
    run(
        """
        sys.path.insert(0, folder)
        allocator, tensor = plugged_in(), filled(1, "cuda")
        allocator.sleep(), allocator.discard("kv_cache"), allocator.sleep(("weights",), {1})
        assert holds(tensor, 1) and not asleep()
        ipcrc.sleep(), allocator.wake_up()
        assert asleep() == {"default"}
        """,
        folder=vllms.write_sketch(tmp_path),
    )


def test_discarding_parameters_keeps_all_else_that_was_loaded(engine):
    engine(
        """
        with allocator.use_memory_pool("weights"):
            parameter, table = filled(1, "cuda", 32 * MIB), filled(2, "cuda")
            scale, dropped = filled(3, "cuda", 4), filled(4, "cuda", 64 * MIB)
            with ipcrc.region("own"):
                own = filled(5, "cuda")
        copied = ipcrc.stats()["backup_copied_bytes"]
        for _ in range(2):
            allocator.sleep(("weights", "runtime"), {parameter.data_ptr()})
        assert asleep() == {"vllm.weights"} and ipcrc.stats()["backup_copied_bytes"] == copied
        own.fill_(6)
        del dropped
        torch.cuda.empty_cache()
        successor = pooled("weights", 7, 64 * MIB)
        allocator.wake_up(["weights"])
        assert holds(table, 2) and holds(scale, 3) and not holds(parameter, 1)
        assert holds(own, 6) and holds(successor, 7)
        """
    )


def test_what_entered_the_region_unseen_is_kept_too(engine):
    engine(
        """
        parameter = pooled("weights", 1)
        with ipcrc.region("vllm.weights"):
            unseen = filled(2, "cuda", 6 * MIB)
        allocator.sleep("weights", {parameter.data_ptr()}), allocator.wake_up()
        assert holds(unseen, 2)
        """
    )


def test_any_wake_brings_back_what_vllm_does_not_defer(engine):
    engine.needs("hasattr(sys.modules['vllm.device_allocator'], 'DEFERRABLE_TAGS')", "such tags")
    engine(
        """
        kept = [pooled(tag, 1) for tag in ("weights", "kv_cache", "runtime", "workspace")]
        allocator.discard(("kv_cache",))
        assert asleep() == {"vllm.kv_cache"}
        allocator.sleep(("weights", "runtime"))
        allocator.wake_up(["kv_cache"])
        assert asleep() == {"vllm.weights"} and holds(kept[2], 1)
        """
    )


def test_graphs_in_its_pool_sleep_and_replay(engine):
    engine(
        """
        for _ in range(2):
            x, graph = pooled("weights", 1), torch.cuda.CUDAGraph()
            with allocator.cudagraph_pool() as pool, torch.cuda.graph(graph, pool):
                y = (x + 1) * 3
                scratch = pooled("workspace", 0)
            allocator.sleep(("weights", "cudagraph"))
            assert "vllm.cudagraph" in asleep()
            allocator.wake_up()
            graph.replay()
            assert holds(y, 6)
            del graph, y, scratch
        """
    )


def test_weights_that_are_replaced_while_loading_strand_nothing(engine):
    engine(
        """
        before = torch.cuda.memory_reserved()
        with allocator.use_memory_pool("weights"):
            layers = [torch.empty(24 * MIB, dtype=torch.uint8, device="cuda") for _ in range(16)]
            for i in range(16):
                layers[i] = torch.empty(12 * MIB, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() - before <= (16 + 1) * 12 * MIB
        del layers
        assert allocator.get_current_usage() == 0
        """
    )


def test_its_weights_can_be_sent(engine, spawn):
    engine.peer.run("weights = pooled('weights', 7)")
    reader = spawn()
    reader.run("t = ipcrc.receive(ticket)", ticket=engine.peer.get("bytes(ipcrc.share(weights))"))
    assert reader.get("holds(t, 7)")
    reader.run("t.fill_(8); torch.cuda.synchronize()")
    reader.exit()
    engine("allocator.sleep('weights'), allocator.wake_up(); assert holds(weights, 8)")
    engine.peer.run("del weights")


def test_a_wake_does_not_undo_what_a_trainer_wrote_to_a_kept_tensor(engine, spawn):
    engine.peer.run("parameter, table = pooled('weights', 1), pooled('weights', 2)")
    trainer = spawn()
    trainer.run("t = ipcrc.receive(ticket)", ticket=engine.peer.get("bytes(ipcrc.share(table))"))
    engine.peer.run("allocator.sleep('weights', {parameter.data_ptr()})")
    trainer.run("t.fill_(7); finish('cuda')")
    engine("allocator.wake_up(); assert holds(table, 7)")
    trainer.exit()
    engine.peer.run("del parameter, table; ipcrc.collect()")


def test_a_wake_frees_what_vllms_own_would(engine):
    engine.needs("'empty_cache' in inspect.getsource(allocator._stock.wake_up)", "such a wake")
    engine(
        """
        before = torch.cuda.memory_reserved()
        filled(1, "cuda", 64 * MIB)
        allocator.wake_up(["kv_cache"])
        assert torch.cuda.memory_reserved() <= before
        """
    )


def test_sleep_mode_with_no_setting_for_its_allocator_reserves_the_cache_once(sketch):
    sketch(
        """
        from torch_ipcrc.integrations.vllm import _kv_cache_memory
        Record = types.SimpleNamespace
        cache = Record(kv_cache_tensors=[Record(size=64 * MIB, shared_by=[])])
        before = torch.cuda.memory_reserved()
        with _kv_cache_memory(Record(model_config=Record(enable_sleep_mode=True)), cache):
            with allocator.use_memory_pool("kv_cache"):
                layer = filled(1, "cuda", 64 * MIB)
                assert torch.cuda.memory_reserved() - before == 64 * MIB
        """
    )


@pytest.mark.standin
def test_a_wake_without_room_can_be_tried_again(engine):
    engine(
        """
        weights = pooled("weights", 1, 16 * MIB)
        allocator.sleep("weights")
        cycle = [torch.empty(torch.cuda.mem_get_info()[0] - 8 * MIB, dtype=torch.uint8, device="cuda")]
        with pytest.raises(torch.OutOfMemoryError):
            allocator.wake_up()
        cycle.append(cycle)
        del cycle
        allocator.wake_up()
        assert holds(weights, 1)
        """
    )


@pytest.mark.parametrize("level", [1, 2])
def test_the_real_worker_sleeps_and_wakes(real, level):
    real(
        f"""
        model, cache = torch.nn.Module(), []
        worker = vllms.worker_with(model, lambda: cache.append(filled(3, "cuda")))
        with worker._maybe_get_memory_pool_context(tag="weights"):
            model.weight = torch.nn.Parameter(filled(1, "cuda"), requires_grad=False)
            model.register_buffer("table", filled(2, "cuda"))
        worker.initialize_from_config(vllms.cache_config(1, 4 * MIB)[0])
        assert sizes()["vllm.weights"] == 8 * MIB and sizes()["vllm.kv_cache"] == 4 * MIB
        worker.sleep({level})
        assert asleep() == {{"vllm.weights", "vllm.kv_cache"}}
        worker.wake_up(["weights"]), worker.wake_up(["kv_cache"])
        assert holds(model.table, 2) and holds(model.weight, 1) == ({level} == 1) and not asleep()
        """
    )


@pytest.mark.parametrize("sleep_mode", [False, True])
def test_weights_and_a_profiled_kv_cache_fit_the_budget(real, sleep_mode):
    real(
        f"""
        from vllm.utils.mem_utils import MemorySnapshot, memory_profiling
        def empty(nbytes):
            return torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        def allocate_cache():
            cache.extend(map(empty, [size] * 40 if by_layer else [40 * size]))
        worker, cache = vllms.worker_with(None, allocate_cache, {sleep_mode}), []
        start, budget, activations = MemorySnapshot(), 5120 * MIB, 64 * MIB
        with worker._maybe_get_memory_pool_context(tag="weights"):
            weights = [empty(20 * MIB) for _ in range(100)]
        assert torch.cuda.memory_reserved() > torch.cuda.memory_allocated() + 16 * MIB
        with memory_profiling(start, weights_memory=2000 * MIB) as result:
            empty(activations)
        size = (budget - result.non_kv_cache_memory) // 40 // 512 * 512
        config, by_layer = vllms.cache_config(40, size)
        worker.initialize_from_config(config)
        empty(activations)
        used = start.free_memory - torch.cuda.mem_get_info()[0]
        assert budget - 192 * MIB <= used <= budget + 4 * MIB, used // MIB
        """
    )


@pytest.mark.parametrize("sleep_mode", [False, True])
def test_a_kv_connector_gets_the_memory_that_it_has_on_stock(real, sleep_mode):
    real(
        f"""
        import ctypes, libcuda
        cache = []
        worker = vllms.worker_with(None, lambda: cache.append(filled(3, "cuda", 300 * MIB)), {sleep_mode}, "any")
        weights = pooled("weights", 1)
        worker.initialize_from_config(vllms.cache_config(1, 300 * MIB)[0])
        address = cache[0].data_ptr()
        if {sleep_mode}:
            assert address in allocator.pointer_to_data
            free = torch.cuda.mem_get_info()[0]
            worker.sleep(1)
            assert torch.cuda.mem_get_info()[0] >= free + 304 * MIB
            worker.wake_up()
            assert holds(weights, 1) and holds(cache[0].fill_(4), 4)
            cache.clear(), allocator.release_pools()
        else:
            libcuda.call("cuIpcGetMemHandle", ctypes.create_string_buffer(64), ctypes.c_uint64(address))
        """
    )


@pytest.mark.parametrize("connector", [None, "any"])
def test_a_connector_that_is_made_for_an_extensible_cache_has_classic_buffers(real, connector):
    real.needs("hasattr(vllm.v1.worker.gpu_worker.Worker, 'extend_kv_cache')", "extensible cache")
    real(
        f"""
        worker, buffers = vllms.worker_with(None, None, False, {connector!r}), []
        worker._kv_cache_config = None
        make_connector = lambda *_: buffers.append(filled(1, "cuda"))
        with mock.patch.object(vllm.v1.worker.gpu_worker, "extend_kv_cache", make_connector):
            worker.extend_kv_cache(1)
        assert sizes().get("vllm.connector", 0) == (4 * MIB if {connector!r} else 0)
        """
    )


def test_the_real_all_reduce_copies_its_input_in_a_graph(real):
    real(
        """
        from vllm.distributed.device_communicators import custom_all_reduce as module
        reducer = module.CustomAllreduce.__new__(module.CustomAllreduce)
        vars(reducer).update(disabled=False, mnnvl_only=False, world_size=2, rank=1, max_size=8 * MIB)
        vars(reducer).update(_ptr=0, buffer_ptrs=[111, 222], _capture_registered=True)
        reducer.register_graph_buffers = lambda: None
        source = torch.empty(1024, device="cuda")
        with mock.patch.object(module, "ops") as ops:
            with reducer.capture(), torch.cuda.graph(torch.cuda.CUDAGraph()):
                assert reducer.custom_all_reduce(source.fill_(1)) is not None
        assert ops.all_reduce.call_args.args[3:] == (222, 8 * MIB)
        """
    )


@pytest.mark.usefixtures("has_vllm")
def test_vllm_accepts_the_benchmarks_engine_and_requests(tmp_path):
    """No kernel runs here, so the engine's core is a mock that has only vLLM's own settings."""
    run_python(
        f"""
        import os, torch, vllms
        from unittest import mock
        from tools.benchmarks import vllm_engine as benchmark

        os.environ.update(benchmark.ENVIRONMENT)
        vllms.import_real()
        from vllm import LLM
        from vllm.v1.engine.llm_engine import LLMEngine

        def start(engine_args, **_):
            config = engine_args.create_engine_config()
            return mock.MagicMock(vllm_config=config, model_config=config.model_config)

        benchmark.write_model({str(tmp_path)!r})
        with (
            # Another process would miss vLLM's kernels.
            mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda job: job()),
            mock.patch.object(LLMEngine, "from_engine_args", start),
            mock.patch.object(LLM, "generate", autospec=True) as generate,
        ):
            benchmark.start_engine({str(tmp_path)!r})
        llm, prompts, sampling = generate.call_args.args
        config = llm.llm_engine.vllm_config
        longest = max(len(prompt["prompt_token_ids"]) for prompt in prompts) + sampling.max_tokens
        assert longest <= config.model_config.max_model_len
        assert len(prompts) in config.compilation_config.cudagraph_capture_sizes
        assert config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        """,
        VLLM_CACHE_ROOT=tmp_path / "cache",
    )


USE_VLLM = """
    from vllm.device_allocator.cumem import CuMemAllocator
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
    print(type(CuMemAllocator.get_instance()).__name__, CustomAllreduce().all_reduce(0, registered=True))
    """
OURS, STOCK = "RegionAllocator copied\n", "CuMemAllocator registered\n"
PLUG_IN = "_torch_ipcrc_entry.load_for_vllm()"


@pytest.fixture
def program(tmp_path):
    def run(*steps, change=(), **environment):
        start = f"sys.path.insert(0, {vllms.write_sketch(tmp_path, *change)!r})"
        lines = "import torch", "import os, sys, _torch_ipcrc_entry", start, *steps
        return run_python("\n".join(map(textwrap.dedent, lines)), **environment)

    return run


@pytest.mark.parametrize(
    ("steps", "result"),
    [
        (["import torch_ipcrc", "import vllm", PLUG_IN], OURS),
        (["import vllm.device_allocator.cumem", PLUG_IN, "import torch_ipcrc"], OURS),
        (["import torch_ipcrc"], "CuMemAllocator copied\n"),
        (
            ["os.environ['TORCH_IPCRC_AUTO_INSTALL'] = '0'", "import torch_ipcrc, vllm", PLUG_IN],
            STOCK,
        ),
    ],
    ids=["usual", "imported later", "plug-ins off", "not installed"],
)
def test_it_follows_the_allocator_in_any_order_of_imports(program, steps, result):
    done = program(*steps, USE_VLLM, "assert not torch.cuda.is_initialized()")
    assert done.stdout == result and "torch_ipcrc" not in done.stderr


def test_a_vllm_that_never_asked_for_us_imports_nothing(program):
    done = program(
        "import vllm; before = dict(os.environ)",
        PLUG_IN,
        USE_VLLM,
        "assert 'torch_ipcrc' not in sys.modules and os.environ == before",
    )
    assert done.stdout == STOCK


def test_a_program_without_vllm_does_not_import_the_integration(program):
    program(
        "import importlib.util, torch_ipcrc; importlib.util.find_spec('vllm')",
        "assert not {'vllm', 'torch_ipcrc.integrations.vllm'} & set(sys.modules)",
        "import vllm; assert type(vllm.__loader__).__name__ == 'SourceFileLoader'",
        "assert 'torch_ipcrc.integrations.vllm' in sys.modules",
    )


def test_a_ray_worker_that_gets_the_setting_late_switches_on_and_passes_it_along(program):
    done = program(
        "import vllm; name = 'VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY'",
        "os.environ.update({name: 'MY_', 'TORCH_IPCRC_ENABLE': '1'})",
        PLUG_IN,
        PLUG_IN,
        USE_VLLM,
        "assert os.environ[name] == 'MY_,TORCH_IPCRC_'",
    )
    assert done.stdout == OURS


@pytest.mark.parametrize(
    ("change", "result", "reason"),
    [
        (("tags=None)", "tags=None, lazily=False)"), "CuMemAllocator copied\n", "wake_up takes (self, tags, lazily)"),
        (("def discard", "def shrink"), "CuMemAllocator copied\n", "shrink takes (self, tags)"),
        (("out=None", "into=None"), "RegionAllocator registered\n", "disable_custom_all_reduce=True"),
    ],
)  # fmt: skip
def test_on_an_unknown_interface_it_says_so_and_leaves_that_part_alone(
    program, change, result, reason
):
    done = program("import torch_ipcrc, vllm", PLUG_IN, USE_VLLM, change=change)
    assert done.stdout == result and reason in done.stderr
    assert done.stderr.count("vLLM 0.0 has an interface that this package doesn't know") == 1


def test_with_fixed_segments_sleep_is_left_to_vllm(program):
    program(
        "import pytest, torch_ipcrc, vllm",
        PLUG_IN,
        USE_VLLM,
        "with pytest.raises(NotImplementedError), CuMemAllocator.instance.use_memory_pool(): pass",
        TORCH_IPCRC_FIXED_SEGMENTS=1,
    )
