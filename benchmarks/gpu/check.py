"""Checks a backend against the reference backend by running the whole engine.

The two outputs cannot simply be compared: in 16 bits, two correct engines may diverge at any near
tie between tokens. So the reference is fed the tested backend's tokens, and each token's logit must
be at or near the reference's highest logit.
"""

import contextlib
import gc
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.gpu.plan import BenchmarkPlan
from benchmarks.gpu.random_weights import RandomWeights
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.hardware.devices import devices_for
from gpu_worker.engine.loading import build_engine, load_model
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.options import EngineOptions, StepLimits
from gpu_worker.engine.request import Request, Sampling

# The reference backend's logit for a generated token may be this far below its highest logit, in
# standard deviations of its logits over the vocabulary. A random token would be about 4 below.
TOLERANCE = 0.5
# Correct engines differ by more where they round activations to 8 bits, which the reference does
# not, and where a near tie in 16 bits sends a token to another expert.
COARSE_TOLERANCE = 1.0
SHARED_PREFIX_TOKENS = 300  # The prefix is longer than a KV cache page of any backend.
CHECKED_LAYERS = 6  # This is enough for every kind of layer, and leaves time for the timings.
CHECKED_WINDOW = 100  # A model's own window is longer than these requests, and would free no page.
# These settings use every filter, and leave only tokens that are nearly the likeliest.
EVERY_FILTER = Sampling(temperature=1e-3, top_k=50, top_p=0.9, min_p=0.1, frequency_penalty=1e-4)


class CheckFailed(Exception):
    pass


def random_model(spec: ModelSpec, options: EngineOptions) -> Decoder:
    return load_model(spec, RandomWeights(devices_for(options)[0]), options)


def check(plan: BenchmarkPlan, spec: ModelSpec, options: EngineOptions) -> str:
    layers = min(spec.num_layers, CHECKED_LAYERS)
    windows = {layer: CHECKED_WINDOW for layer in spec.windows if layer < layers}
    spec = replace(spec, num_layers=layers, windows=windows)
    generator, vocabulary = random.Random(0), range(spec.vocab_size)
    prefix = generator.choices(vocabulary, k=SHARED_PREFIX_TOKENS)
    requests = [
        Request(
            str(number),
            prefix * (number % 2 == 0) + generator.choices(vocabulary, k=generator.randint(1, 90)),
            max_tokens=generator.randint(4, min(40, plan.max_length)),
        )
        for number in range(plan.num_checked)
    ]
    requests.append(Request("drawn", [1], 4, EVERY_FILTER))
    answers = _generate(plan, spec, options, requests)
    gc.collect()  # Free the tested engine, whose KV cache fills the GPU.
    reference = random_model(spec, replace(options, backend="reference"))
    shortfall = torch.cat([shortfalls(reference, r.prompt, answers[r.id]) for r in requests])
    summary = (
        f"{int((shortfall == 0).sum())} of {len(shortfall)} tokens are the reference's choice; "
        f"the worst is {shortfall.max():.2f} deviations below it"
    )
    is_coarse = options.quantize in ("fp8", "w8a8") or (spec.experts and options.dtype != "float32")
    if not shortfall.max() < (COARSE_TOLERANCE if is_coarse else TOLERANCE):
        raise CheckFailed(summary)
    return summary


@torch.inference_mode()
def shortfalls(reference: Decoder, prompt: list[int], answer: list[int]) -> torch.Tensor:
    """Return how far each answer token's logit is below the highest logit at its position.

    The logits come from the `reference` model, and the unit is their standard deviation.
    """
    tokens, device = prompt + answer[:-1], reference.backend.device
    groups = len(CacheLayout.of(reference.spec, reference.max_context).windows)
    pages = groups * (len(tokens) // reference.backend.page_size + 1)
    runner = ModelRunner(reference, pages, StepLimits(1, len(tokens)))
    logits = runner.prefill_alone(tokens, range(len(prompt) - 1, len(tokens)))
    chosen = logits.gather(1, torch.tensor(answer, device=device).unsqueeze(1)).squeeze(1)
    return (logits.amax(1) - chosen) / logits.std(1)


def _generate(
    plan: BenchmarkPlan, spec: ModelSpec, options: EngineOptions, requests: list[Request]
) -> dict[str, list[int]]:
    options = replace(options, max_batch_tokens=plan.check_step_tokens)
    engine, answers = build_engine(random_model(spec, options), options), defaultdict(list)
    for request in requests:
        engine.add(request)
    with _forbidding_host_sync(engine.model.backend.device):
        while engine.has_work:
            for output in engine.step():
                answers[output.request_id].append(output.token)
    return answers


@contextlib.contextmanager
def _forbidding_host_sync(device: torch.device) -> Iterator[None]:
    """Make torch raise an error at calls that make the host wait for the GPU, like `.item()`."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield
