"""The model shapes and the requests that the GPU benchmark runs."""

import random
from dataclasses import dataclass, replace

from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request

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
# These are the dimensions of Qwen3-0.6B, for which other engines publish figures.
LLAMA_06B = replace(
    LLAMA_8B,
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_layers=28,
    num_heads=16,
    tied_embeddings=True,
)
TINY = replace(
    LLAMA_06B,
    vocab_size=256,
    hidden_size=64,
    intermediate_size=96,
    num_layers=2,
    num_heads=2,
    num_kv_heads=1,
    head_dim=32,
)


@dataclass(frozen=True)
class BenchmarkPlan:
    shapes: dict[str, ModelSpec]
    options: EngineOptions
    num_checked: int
    # The correctness check computes at most this many tokens per step, to force chunked prefill.
    check_step_tokens: int
    num_timed: int
    min_length: int  # Timed prompts and answers have `min_length` to `max_length` tokens.
    max_length: int
    generate_batch_sizes: tuple[int, ...]
    matmul_size: int  # Square matrices of this size measure the device's peak rates.

    def backlog(self, spec: ModelSpec, seed: int = 0) -> list[Request]:
        generator = random.Random(seed)

        def length() -> int:
            return generator.randint(self.min_length, self.max_length)

        return [
            Request(str(number), generator.choices(range(spec.vocab_size), k=length()), length())
            for number in range(self.num_timed)
        ]

    def single_stream(self, spec: ModelSpec) -> list[Request]:
        prompt = self.backlog(spec, seed=1)[0].prompt[: self.min_length]
        return [Request("single", prompt, self.max_length)]


FULL = BenchmarkPlan(
    shapes={"8B": LLAMA_8B, "0.6B": LLAMA_06B},
    options=EngineOptions(device="cuda"),
    num_checked=96,
    check_step_tokens=2048,
    num_timed=256,
    min_length=100,
    max_length=1024,
    generate_batch_sizes=(32, 64, 128, 256),
    matmul_size=8192,
)
SMOKE = BenchmarkPlan(
    shapes={"tiny": TINY},
    options=EngineOptions(device="cpu", dtype="float32", max_batch_size=4),
    num_checked=3,
    check_step_tokens=300,
    num_timed=4,
    min_length=4,
    max_length=12,
    generate_batch_sizes=(2, 4),
    matmul_size=256,
)
