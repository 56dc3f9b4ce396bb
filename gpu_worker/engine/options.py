"""The engine's options, and the limits on the size of one step."""

from dataclasses import dataclass, replace
from typing import Literal

from gpu_worker.engine.request import URGENT

BackendName = Literal["auto", "cpu", "flash", "triton", "reference"]
DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal["none", "int8", "int4", "w8a8", "fp8"]
KVDtypeName = Literal["auto", "int8"]
ModelImpl = Literal["auto", "transformers"]

MAX_SPECULATIVE_TOKENS = 15  # This limit is for one sequence in one step.


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The user's engine settings.

    `auto` or None picks a value to fit the machine and the model, except that a `draft_model` of
    None means no draft model.
    """

    device: str = "auto"
    backend: BackendName = "auto"
    model_impl: ModelImpl = "auto"
    dtype: DtypeName = "auto"
    quantize: Quantization = "none"
    kv_dtype: KVDtypeName = "auto"
    tensor_parallel: int = 1
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    max_context: int | None = None
    max_wait_ms: float = 0
    kv_cache_mb: int | None = None
    gpu_memory_fraction: float = 0.9
    cuda_graphs: bool = True
    prompt_lookup: bool | None = None
    # This smaller model proposes speculative tokens. It is named in the same form as --model.
    draft_model: str | None = None

    def step_limits(self, default: "StepLimits") -> "StepLimits":
        sequences, tokens = self.max_batch_size, self.max_batch_tokens
        return replace(
            default, sequences=sequences or default.sequences, tokens=tokens or default.tokens
        )


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    tokens: int
    # Once a step has urgent (top-priority) requests, other requests may fill it only up to this
    # many tokens. The size is chosen to take little longer than a step of one token.
    urgent_tokens: int = 8

    @property
    def sampled_rows(self) -> int:
        """Return the most tokens that one step may sample. Each speculative token adds a sample.

        The same limit applies, separately, to the prompt logprobs that one step computes.
        """
        return min(self.tokens, max(self.sequences, 1 + MAX_SPECULATIVE_TOKENS))

    def should_wait_for_more(self, waiting: list[tuple[int, int]]) -> bool:
        """Return whether an idle engine could usefully wait for more requests before it steps.

        `waiting` holds each request's priority and length. The answer is no if these requests
        already fill a step, or if any of them is urgent.
        """
        is_full = len(waiting) >= self.sequences or sum(n for _, n in waiting) >= self.tokens
        return not is_full and all(priority != URGENT for priority, _ in waiting)


CPU_LIMITS = StepLimits(128, 512)
# A GPU gets the last of these for which it has the GiB to spare beside the weights. A larger step
# is more efficient, but its activations and logits take memory from the KV cache.
GPU_LIMITS = {
    0: StepLimits(256, 4096, 128),
    24: StepLimits(512, 8192, 128),
    48: StepLimits(1024, 8192, 128),
}
ENCODER_LIMITS = {"cpu": StepLimits(512, 1024), "cuda": StepLimits(2048, 16_384)}
# The adapter pads an encoder's texts, and a larger step has more texts of nearly equal length.
ADAPTED_ENCODER_LIMITS = ENCODER_LIMITS | {"cpu": StepLimits(512, 4096)}
