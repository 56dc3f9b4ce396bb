"""Times transformers' `generate` on a padded batch of requests, as the GPU benchmark's baseline."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.gpu.measurement import synchronized_time
from benchmarks.gpu.plan import BenchmarkPlan
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.hardware.devices import devices_for
from gpu_worker.engine.request import Request

PROBED_STEPS = 4
# Only one batch size is timed in full: the smallest whose estimated tokens per second are at least
# this share of the best size's. A smaller batch keeps the benchmark short.
NEAR_BEST_RATIO = 0.97


@dataclass
class StepClock:
    """A streamer for `generate` that records the time at the start and after each step."""

    device: torch.device
    times: list[float] = field(default_factory=list)

    def put(self, _: torch.Tensor) -> None:
        self.times.append(synchronized_time(self.device))

    def end(self) -> None:
        pass


def time_generate(plan: BenchmarkPlan, spec: ModelSpec) -> tuple[int, float]:
    """Time `generate` at a near-best batch size, and return that size and its tokens per second.

    Only the output tokens that the requests ask for are counted, not padding.
    """
    # cuDNN's attention builds a new plan for each length, which would slow the baseline unfairly.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, backlog = _build(spec, devices_for(plan.options)[0]), plan.burst(spec)
    _run(model, backlog[:1], plan.min_length, 2)
    expected = {}
    with contextlib.suppress(torch.OutOfMemoryError):
        for size in plan.generate_batch_sizes:
            expected[size] = _expected_rate(model, backlog[:size])
    while expected:
        size = min(
            s for s, rate in expected.items() if rate >= NEAR_BEST_RATIO * max(expected.values())
        )
        del expected[size]
        with contextlib.suppress(torch.OutOfMemoryError):
            requests = backlog[:size]
            times = _run(model, requests, *_max_lengths(requests))
            return size, sum(r.max_tokens for r in requests) / (times[-1] - times[0])
    raise torch.OutOfMemoryError("No batch size fits")


def _expected_rate(model: Any, requests: list[Request]) -> float:
    """Estimate tokens per second from a few steps, since a full run per size takes minutes."""
    prompt, answer = _max_lengths(requests)
    mean_context = prompt + answer // 2
    times = _run(model, requests, mean_context, PROBED_STEPS + 2)
    prefill = (times[1] - times[0]) * prompt / mean_context
    step = (times[-1] - times[2]) / PROBED_STEPS
    return sum(request.max_tokens for request in requests) / (prefill + step * answer)


def _max_lengths(requests: list[Request]) -> tuple[int, int]:
    return max(len(r.prompt) for r in requests), max(r.max_tokens for r in requests)


def _run(model: Any, requests: list[Request], width: int, new_tokens: int) -> list[float]:
    padded = [([-1] * width + request.prompt)[-width:] for request in requests]
    ids, clock = torch.tensor(padded, device=model.device), StepClock(model.device)
    model.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=new_tokens,
        do_sample=False,
        streamer=clock,
    )
    return clock.times


def _build(spec: ModelSpec, device: torch.device) -> Any:
    settings: dict[str, Any] = {
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": spec.num_layers,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        "max_position_embeddings": spec.max_context,
        "tie_word_embeddings": spec.tied_embeddings,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        return AutoModelForCausalLM.from_config(LlamaConfig(**settings), dtype=dtype).eval()
