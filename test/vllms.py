"""Two vLLMs for tests: a sketch of what our plug-in relies on, and the real one without its kernels."""

import sys
import textwrap
from types import SimpleNamespace
from unittest import mock

import torch

SKETCH = {
    "vllm/__init__.py": "__version__ = '0.0'",
    "vllm/device_allocator/__init__.py": "DEFERRABLE_TAGS = 'weights', 'kv_cache'",
    "vllm/device_allocator/cumem.py": """
        class CuMemAllocator:
            instance, default_tag = None, "default"

            @staticmethod
            def get_instance():
                return CuMemAllocator.instance or CuMemAllocator()

            def use_memory_pool(self, tag=None): raise NotImplementedError
            def sleep(self, offload_tags=None, discardable=()): raise NotImplementedError
            def discard(self, tags): raise NotImplementedError
            def wake_up(self, tags=None): __import__("torch").cuda.empty_cache()
            def cudagraph_pool(self): raise NotImplementedError
            def get_current_usage(self): return 0
        """,
    "vllm/distributed/device_communicators/custom_all_reduce.py": """
        class CustomAllreduce:
            def all_reduce(self, inp, *, out=None, registered=False):
                return "registered" if registered else "copied"
        """,
}


def write_sketch(folder, old="", new=""):
    for name, source in SKETCH.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source).replace(old, new))
    return str(folder)


def import_real():
    """vLLM as on a GPU. Its compiled kernels, which the stand-in could not run, do nothing."""
    for name in ABSENT_MODULES:
        sys.modules[name] = mock.MagicMock(__spec__=mock.MagicMock())
    library = torch.library.Library("_C", "FRAGMENT")
    for name in "scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported":
        setattr(torch.ops._C, f"cutlass_{name}", lambda capability: False)
    for name in ABSENT_OPS:
        library.define(f"{name}(Tensor(a!) absent) -> ()")
    import_real.library = library

    import vllm.platforms

    # Its own search asks NVML.
    with mock.patch.object(vllm.platforms, "resolve_current_platform_cls_qualname") as resolve:
        resolve.return_value = "vllm.platforms.cuda.NonNvmlCudaPlatform"
        vllm.platforms._current_platform = None
        assert vllm.platforms.current_platform.is_cuda()


# vLLM names these while it is imported.
ABSENT_MODULES = [
    "compressed_tensors",
    "compressed_tensors.quantization",
    "vllm._C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "xgrammar",
    "xgrammar.openai_tool_call_schema",
    "xgrammar.structural_tag",
]
ABSENT_OPS = """
    static_scaled_fp8_quant dynamic_scaled_fp8_quant dynamic_per_token_scaled_fp8_quant
    per_token_group_fp8_quant silu_and_mul rotary_embedding
    """.split()  # noqa: SIM905


def worker_with(model, allocate_cache, sleep_mode=True, connector=None):
    """The real Worker, around a runner that has only a model and allocates a KV cache."""
    from vllm.v1.worker.gpu_worker import Worker

    def initialize_kv_cache(config, kv_cache_allocation_context=None):
        with kv_cache_allocation_context or mock.MagicMock():
            allocate_cache()

    worker = Worker.__new__(Worker)
    worker.model_config = SimpleNamespace(
        enable_cumem_allocator=sleep_mode,
        enable_nccl_comm_suspend=False,
        enable_return_routed_experts=False,
        sleep_mode_backend="cumem",
        sleep_preserve_parameter_names=(),
    )
    worker.vllm_config = SimpleNamespace(
        model_config=worker.model_config,
        kv_transfer_config=connector
        and SimpleNamespace(kv_connector=connector, is_kv_transfer_instance=False),
    )
    worker.cache_config = mock.MagicMock(enable_extensible_kv_cache=False)
    worker.model_runner = mock.MagicMock(
        model=model, extensible_kv_cache=None, initialize_kv_cache=initialize_kv_cache
    )
    worker.model_runner.get_model.return_value = model
    worker.get_draft_model = lambda: None
    worker.device = torch.device("cuda", 0)
    worker._sleep_mode_backend, worker._sleep_saved_buffers = None, {}
    worker._sleep_saved_draft_buffers, worker._sleep_saved_parameters = {}, {}
    worker._sleep_rebuild_draft_metadata_buffers = False
    return worker


def cache_config(layers, nbytes):
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheTensor

    by_layer = "shared_by" in KVCacheTensor.__dataclass_fields__
    tensors = [KVCacheTensor(nbytes, [str(i)]) for i in range(layers)] if by_layer else []
    return KVCacheConfig(1, tensors, []), by_layer
