"""Times Headrace's engine, and counts the minimum memory reads and arithmetic for its steps."""

from dataclasses import dataclass, replace

from benchmarks.gpu.check import random_model
from benchmarks.gpu.measurement import Measurement, measuring
from benchmarks.gpu.plan import BenchmarkModel, BenchmarkPlan
from benchmarks.gpu.steady_backlog import SteadyBacklog
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.fit import weight_bytes
from gpu_worker.engine.loading import build_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request

# Each pair is the length of a prompt and of its answer.
Lengths = list[tuple[int, int]]


@dataclass(frozen=True)
class EngineTiming:
    output_tokens: int
    measurement: Measurement
    bytes_read: int
    flops: int

    @property
    def tokens_per_second(self) -> float:
        return self.output_tokens / self.measurement.seconds


def time_engine(
    plan: BenchmarkPlan, model: BenchmarkModel, options: EngineOptions
) -> dict[str, EngineTiming]:
    spec = model.spec
    engine = build_engine(random_model(spec, options), options)
    engine.warm_up()
    _time(engine, [replace(request, max_tokens=4) for request in plan.burst(spec, seed=2)[:32]])
    return {
        "burst": _time(engine, plan.burst(spec)),
        "single stream": _time(engine, plan.single_stream(spec)),
        # This comes last, because it leaves the engine full.
        "steady backlog": _time_steady(engine, plan, model),
    }


def _time(engine: Engine, requests: list[Request]) -> EngineTiming:
    tokens = steps = 0
    with measuring(engine.model.backend.device) as measurement:
        for request in requests:
            engine.add(request)
        while engine.has_work:
            outputs = engine.step()
            tokens, steps = tokens + len(outputs), steps + bool(outputs)
    lengths = [(len(request.prompt), request.max_tokens) for request in requests]
    return EngineTiming(tokens, measurement, *_work_of(engine, lengths, steps))


def _time_steady(engine: Engine, plan: BenchmarkPlan, model: BenchmarkModel) -> EngineTiming:
    backlog, slots = (
        SteadyBacklog(engine, model.sampling, *plan.steady_lengths),
        engine.capacity.slots,
    )
    # The first requests have shorter answers, so the clock starts once they have ended.
    for _ in backlog.run(slots + slots // 4):
        pass
    with measuring(engine.model.backend.device) as measurement:
        counts = [len(outputs) for outputs in backlog.run(slots)]
    lengths = [plan.steady_lengths] * round(sum(counts) / plan.steady_lengths[1])
    return EngineTiming(sum(counts), measurement, *_work_of(engine, lengths, len(counts)))


def _work_of(engine: Engine, lengths: Lengths, steps: int) -> tuple[int, int]:
    model, spec = engine.model, engine.model.spec
    assert isinstance(spec, ModelSpec)
    itemsize = model.backend.dtype.itemsize
    cached, flops = minimum_work(spec, lengths)
    looked_up = 0 if spec.tied_embeddings else spec.vocab_size * spec.hidden_size * itemsize
    weights = weight_bytes(spec, model.quantize, itemsize) - looked_up
    if spec.experts and len(lengths) == 1:
        weights = int(weights * _active_parameters(spec) / spec.num_parameters)
    return steps * weights + cached * model.backend.kv_dtype.itemsize, flops


def minimum_work(spec: ModelSpec, lengths: Lengths) -> tuple[int, int]:
    """Return how many KV cache values the requests must read, and their FLOPs.

    Padding and recomputation are not counted.
    """
    layers = _active_parameters(spec) - spec.num_embedding_parameters
    windows = [spec.windows.get(layer, spec.max_context) for layer in range(spec.num_layers)]
    values = flops = 0
    for prompt, answer in lengths:
        computed = prompt + answer - 1

        def keys_seen(first: int, last: int = computed) -> int:
            return sum(
                windows.count(window) * sum(min(n, window) for n in range(first, last + 1))
                for window in set(windows)
            )

        values += keys_seen(prompt) * 2 * spec.num_kv_heads * spec.head_dim
        attention = 4 * spec.num_heads * spec.head_dim * keys_seen(1)
        flops += 2 * layers * computed + 2 * spec.vocab_size * spec.hidden_size * answer + attention
    return values, flops


def _active_parameters(spec: ModelSpec) -> int:
    experts = spec.experts and replace(spec.experts, count=spec.experts.per_token)
    return replace(spec, experts=experts).num_parameters
