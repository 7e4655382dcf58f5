"""Compares the tokens a second that vLLM generates on a GPU, on our allocator and on stock.

The model is a Llama of 0.5B random parameters, compiled and in CUDA graphs. It is so small that the
CPU sets the pace, which is where an allocator shows most. The engines stay up side by side, each in
the process that drives it, and take turns on one core in short rounds.
"""

import argparse
import importlib.util
import os
import tempfile
import time
from typing import Any

from .report import report
from .side_by_side import Figures, keep_to_one_core, measure, started

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 32, 16, 64
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # Kernels that are chosen by timing could differ between the engines.
    "TORCHINDUCTOR_DETERMINISTIC": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}

# Of this process.
engine: Any = None


def write_model(folder: str) -> None:
    from transformers import LlamaConfig

    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=2048,
        intermediate_size=16384,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=16384,
    ).save_pretrained(folder)


def start_engine(model: str) -> None:
    from vllm import LLM

    global engine
    engine = LLM(
        model,
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=PROMPT_TOKENS + NEW_TOKENS,
        max_num_seqs=PROMPTS,
        enable_prefix_caching=False,
        # Profiling would count the memory of the other engines.
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.1,
        # Triton writes every kernel, so none needs to have been built for this GPU.
        attention_backend="TRITON_ATTN",
        compilation_config={
            "custom_ops": ["none"],
            "cudagraph_capture_sizes": [PROMPTS],
            "inductor_compile_config": {"combo_kernels": False, "benchmark_combo_kernel": False},
        },
    )
    generate()


def generate() -> int:
    """Returns the number of new tokens."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(n, n + PROMPT_TOKENS))} for n in range(PROMPTS)]
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False
    )
    answers = engine.generate(prompts, sampling, use_tqdm=False)
    return sum(len(answer.outputs[0].token_ids) for answer in answers)


def time_a_round() -> Figures:
    began = time.perf_counter()
    return {"tokens a second from vLLM": generate() / (time.perf_counter() - began)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=61)
    options = parser.parse_args()
    if not importlib.util.find_spec("vllm"):
        print("This needs vLLM, in a version that is built for the installed torch.")
        return

    os.environ.update(ENVIRONMENT)
    # The second stock process shows how far two processes differ by chance.
    with (
        started({"native": "", "native again": ""}) as processes,
        tempfile.TemporaryDirectory() as model,
    ):
        write_model(model)
        for start in [process.submit(start_engine, model) for process in processes.values()]:
            start.result()
        keep_to_one_core(processes)
        for name, ours, stock in measure(processes, time_a_round, options.rounds):
            report(name, ours, stock, 0.98, higher_is_better=True)


if __name__ == "__main__":
    main()
