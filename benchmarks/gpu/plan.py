"""The model shapes and the requests that the GPU benchmark runs."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from gpu_worker.engine.config.families import FAMILIES
from gpu_worker.engine.config.spec import ExpertsSpec, ModelSpec
from gpu_worker.engine.options import EngineOptions, Quantization
from gpu_worker.engine.request import Request, Sampling

PROMPT_TOKENS, ANSWER_TOKENS = 500, 200  # These are the lengths in a steady backlog.

LLAMA_8B = ModelSpec(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    max_context=4096,
    norm_epsilon=1e-5,
    rope={"rope_type": "default", "rope_theta": 500_000.0},
    tied_embeddings=False,
)
QWEN3_06B = replace(
    LLAMA_8B,
    family=FAMILIES["Qwen3ForCausalLM"],
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_layers=28,
    num_heads=16,
    tied_embeddings=True,
)
QWEN3_30B_A3B = replace(
    QWEN3_06B,
    hidden_size=2048,
    intermediate_size=6144,
    num_layers=48,
    num_heads=32,
    num_kv_heads=4,
    tied_embeddings=False,
    experts=ExpertsSpec(
        layers=frozenset(range(48)),
        count=128,
        per_token=8,
        intermediate_size=768,
        normalizes_router_weights=True,
    ),
)
QWEN25_7B = replace(
    LLAMA_8B,
    family=FAMILIES["Qwen2ForCausalLM"],
    vocab_size=152_064,
    hidden_size=3584,
    intermediate_size=18_944,
    num_layers=28,
    num_heads=28,
    num_kv_heads=4,
)
GEMMA_4B = replace(
    LLAMA_8B,
    family=FAMILIES["Gemma3ForCausalLM"],
    vocab_size=262_208,
    hidden_size=2560,
    intermediate_size=10_240,
    num_layers=34,
    num_heads=8,
    num_kv_heads=4,
    head_dim=256,
    tied_embeddings=True,
    windows={layer: 1024 for layer in range(34) if layer % 6 != 5},
)
GEMMA_27B = replace(
    GEMMA_4B,
    hidden_size=5376,
    intermediate_size=21_504,
    num_layers=62,
    num_heads=32,
    num_kv_heads=16,
    head_dim=128,
    windows={layer: 1024 for layer in range(62) if layer % 6 != 5},
)
TINY = replace(
    LLAMA_8B,
    tied_embeddings=True,
    vocab_size=256,
    hidden_size=64,
    intermediate_size=96,
    num_layers=2,
    num_heads=2,
    num_kv_heads=1,
    head_dim=32,
)


@dataclass(frozen=True)
class BenchmarkModel:
    spec: ModelSpec
    sampling: Sampling  # These are the defaults in the model's generation_config.json.
    quantize: Quantization = "none"
    kv_dtype: Literal["auto", "int8"] = "auto"

    def options(self, base: EngineOptions) -> EngineOptions:
        return replace(base, quantize=self.quantize, kv_dtype=self.kv_dtype)


@dataclass(frozen=True)
class BenchmarkPlan:
    models: dict[str, BenchmarkModel]
    options: EngineOptions
    num_checked: int
    # The correctness check computes at most this many tokens per step, to force chunked prefill.
    check_step_tokens: int
    steady_lengths: tuple[int, int]
    num_timed: int  # This many requests arrive together in a burst.
    min_length: int  # A burst's prompts and answers have `min_length` to `max_length` tokens.
    max_length: int
    generate_batch_sizes: tuple[int, ...]
    matmul_size: int  # Square matrices of this size measure the device's peak rates.

    def burst(self, spec: ModelSpec, seed: int = 0) -> list[Request]:
        generator = random.Random(seed)

        def length() -> int:
            return generator.randint(self.min_length, self.max_length)

        return [
            Request(str(number), generator.choices(range(spec.vocab_size), k=length()), length())
            for number in range(self.num_timed)
        ]

    def single_stream(self, spec: ModelSpec) -> list[Request]:
        prompt = self.burst(spec, seed=1)[0].prompt[: self.min_length]
        return [Request("single", prompt, self.max_length)]


LLAMA_SAMPLING = Sampling(temperature=0.6, top_p=0.9)
QWEN3_SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95)
QWEN25_SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)
FULL = BenchmarkPlan(
    models={
        "8B": BenchmarkModel(LLAMA_8B, LLAMA_SAMPLING),
        "8B-fp8": BenchmarkModel(LLAMA_8B, LLAMA_SAMPLING, "fp8"),
        "8B-int4": BenchmarkModel(LLAMA_8B, LLAMA_SAMPLING, "int4", "int8"),
        "0.6B": BenchmarkModel(QWEN3_06B, QWEN3_SAMPLING),
        "30B-A3B": BenchmarkModel(QWEN3_30B_A3B, QWEN3_SAMPLING),
        "qwen2.5-7B": BenchmarkModel(QWEN25_7B, QWEN25_SAMPLING),
        "gemma-4B": BenchmarkModel(GEMMA_4B, Sampling(temperature=1, top_k=64, top_p=0.95)),
    },
    options=EngineOptions(device="cuda"),
    num_checked=96,
    check_step_tokens=2048,
    steady_lengths=(PROMPT_TOKENS, ANSWER_TOKENS),
    num_timed=256,
    min_length=100,
    max_length=1024,
    generate_batch_sizes=(32, 64, 128, 256),
    matmul_size=8192,
)
SMOKE = BenchmarkPlan(
    models={"tiny": BenchmarkModel(TINY, QWEN25_SAMPLING)},
    options=EngineOptions(device="cpu", dtype="float32", max_batch_size=4),
    num_checked=3,
    check_step_tokens=300,
    steady_lengths=(5, 2),
    num_timed=4,
    min_length=4,
    max_length=12,
    generate_batch_sizes=(2, 4),
    matmul_size=256,
)
