"""Helpers that build an engine and run requests on it directly, with no job queue."""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.self_check import KernelUses, require_agreement
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.reader import read_spec
from gpu_worker.engine.config.spec import ModelSpec, QuantizationSpec
from gpu_worker.engine.core.block_pool import BlockPool
from gpu_worker.engine.core.kv_cache import PageAllocator
from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.grammars.compiler import GrammarCompiler
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.models.weights import SafetensorsWeights
from gpu_worker.engine.options import StepLimits
from gpu_worker.engine.request import Request, Sampling
from gpu_worker.engine.sampling.sampler import filters_of

MAX_CONTEXT = 1024
SETTINGS = [
    {},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 0.7, "frequency_penalty": 1.5},
    {"repetition_penalty": 1.5},
]


class CountingScheduler(Scheduler):
    preemptions = 0

    def _preempt(self, sequence):
        self.preemptions += 1
        super()._preempt(sequence)


def long_except(quick, *axes):
    """Return every combination of the axes as test parameters, marked `long` unless in `quick`."""
    combinations = list(product(*axes))
    assert set(quick) <= set(combinations)
    return [
        pytest.param(*values, marks=() if values in quick else pytest.mark.long)
        for values in combinations
    ]


def spec_with_heads(heads, kv_heads, head_dim):
    """Return a one-layer model spec with the given attention heads.

    The vocabulary, hidden and MLP sizes are not powers of two, so that kernels have to handle a
    partly filled last block.
    """
    return ModelSpec(
        vocab_size=259,
        hidden_size=96,
        intermediate_size=1040,
        num_layers=1,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_context=MAX_CONTEXT,
        norm_epsilon=1e-5,
        rope={"rope_type": "default", "rope_theta": 1e4},
        tied_embeddings=True,
    )


def attention_input(new_tokens, lengths, tables):
    """Return a step input that has only the fields that attention reads."""
    return StepInput.of([0] * sum(new_tokens), new_tokens, lengths, tables.unsqueeze(1))


def one_layer_cache(backend, spec, num_pages, window=0):
    return backend.allocate_cache(spec, CacheLayout((window,), 1, ((0, 0),)), num_pages)


def backend_named(name):
    if name == "cpu":
        return CpuBackend(torch.float32)
    from gpu_worker.engine.backends.gpu.backend import TritonBackend

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return {"reference": ReferenceBackend, "triton": TritonBackend}[name](device, torch.float32)


def filters(settings, draws):
    table = np.array(list(map(filters_of, settings)), np.float32)
    table[:, -1] = np.asarray(draws)
    return table


def load_model(folder, backend, max_context=MAX_CONTEXT, quantize="none"):
    with SafetensorsWeights(folder, read_spec(folder).family.prefix) as weights:
        return Decoder(read_spec(folder), weights, backend, max_context, quantize)


def new_engine(
    model,
    engine_class=Engine,
    *,
    num_pages=256,
    max_batch_tokens=4096,
    graph_rows=0,
    tokenizer=None,
):
    limits = StepLimits(32, max_batch_tokens)
    runner = ModelRunner(model, num_pages, limits, graph_rows=graph_rows)
    allocator = PageAllocator(BlockPool(num_pages, model.backend.page_size), runner.layout.windows)
    scheduler = CountingScheduler(allocator, limits, MAX_CONTEXT)
    return engine_class(
        runner, scheduler, grammars=GrammarCompiler(tokenizer, model.spec.vocab_size)
    )


def generate(engine, requests):
    """Run the requests, and return each one's tokens and each one's count of cached tokens."""
    answers = outputs_of(engine, requests)
    return [[o.token for o in a] for a in answers], [a[-1].cached_tokens for a in answers]


def outputs_of(engine, requests):
    for request in requests:
        engine.add(request)
    outputs = defaultdict(list)
    while engine.has_work:
        for output in engine.step():
            outputs[output.request_id].append(output)
    return [outputs[request.id] for request in requests]


def some_requests(generator):
    stems = [generator.choices(range(259), k=length) for length in (0, 16, 40)]
    return [
        Request(
            str(number),
            generator.choice(stems) + generator.choices(range(259), k=generator.randint(1, 30)),
            max_tokens=generator.choice([1, 2, 20, 60, 60]),
            sampling=Sampling(seed=number, **generator.choice(SETTINGS)),
            end_tokens=frozenset(generator.sample(range(259), generator.choice([0, 12]))),
            priority=generator.randint(0, 1),
        )
        for number in range(24)
    ]


def run_arrivals(engine, requests, cancel_after):
    """Add one request per step, and return each request's (token, finish reason) pairs.

    `cancel_after` maps a request's id to the number of tokens after which it is aborted.
    """
    arriving, answers = list(requests), defaultdict(list)
    while arriving or engine.has_work:
        if arriving:
            engine.add(arriving.pop())
        for output in engine.step():
            answer, limit = answers[output.request_id], cancel_after.get(output.request_id)
            # A step can yield several tokens, so ignore any that come after the abort.
            if len(answer) != limit:
                answer.append((output.token, output.finish_reason))
            if len(answer) == limit:
                engine.abort(output.request_id)
    assert engine.scheduler.pool.num_free == engine.scheduler.pool.num_pages
    return answers


@torch.inference_mode()
def next_logits(model, prompts, max_batch_tokens=4096):
    """Prefill the prompts together, and return the logits that follow each prompt."""
    engine, rows = new_engine(model, max_batch_tokens=max_batch_tokens), {}
    for number, prompt in enumerate(prompts):
        engine.add(Request(str(number), prompt, max_tokens=1))
    while chunks := engine.scheduler.schedule():
        logits = engine.runner.forward(engine.runner.builder.build(chunks, {})).clone()
        rows |= zip((int(c.sequence.request.id) for c in chunks if c.samples), logits, strict=True)
        engine.scheduler.update(chunks, [0] * len(logits))
    return torch.stack([rows[number] for number in range(len(prompts))])


def check_the_adapters_kernels(backend, **options):
    """Run the start-up check of a model that has sinks, caps, images, states and MXFP4 experts."""
    spec = spec_with_heads(4, 2, 32)
    uses = KernelUses([spec], has_scoring=True, has_stacks=True, deltas=[(2, 4, 16, 32)])
    mxfp4 = QuantizationSpec(packing="mxfp4", bits=4, blocks=frozenset())
    require_agreement(backend, replace(spec, quantization=mxfp4), uses=uses, **options)
