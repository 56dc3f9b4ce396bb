"""What a user may choose about an engine."""

from dataclasses import dataclass
from typing import Literal

from gpu_worker.engine.request import URGENT

BackendName = Literal["auto", "cpu", "flash", "triton", "reference"]
DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal["none", "int8"]

MAX_SPECULATIVE_TOKENS = 15  # for one sequence in one step


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`auto` and None mean: fit the machine and the model."""

    device: str = "auto"
    backend: BackendName = "auto"
    dtype: DtypeName = "auto"
    quantize: Quantization = "none"
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    max_context: int | None = None
    max_wait_ms: float = 0
    kv_cache_mb: int | None = None
    gpu_memory_fraction: float = 0.9
    cuda_graphs: bool = True
    prompt_lookup: bool | None = None
    draft_model: str | None = None  # as --model takes it


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    tokens: int
    urgent_tokens: int = 8  # a step of this many takes little longer than a step of one

    @property
    def sampled_rows(self) -> int:
        """The most rows of logits in a step, guesses included."""
        return min(self.tokens, max(self.sequences, 1 + MAX_SPECULATIVE_TOKENS))

    def could_take_more(self, waiting: list[tuple[int, int]]) -> bool:
        """Whether a first step of these priorities and lengths has room, and nothing urgent."""
        is_full = len(waiting) >= self.sequences or sum(n for _, n in waiting) >= self.tokens
        return not is_full and all(priority != URGENT for priority, _ in waiting)


DEFAULT_LIMITS = {"cpu": StepLimits(128, 512), "cuda": StepLimits(256, 8192, 128)}
ENCODER_LIMITS = {"cpu": StepLimits(512, 1024), "cuda": StepLimits(2048, 16_384)}
