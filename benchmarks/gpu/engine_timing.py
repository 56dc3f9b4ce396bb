"""Times Headrace's engine, and counts the minimum memory reads and arithmetic for its steps."""

from dataclasses import dataclass, replace

from benchmarks.gpu.check import random_model
from benchmarks.gpu.measurement import Measurement, measuring
from benchmarks.gpu.plan import BenchmarkPlan
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.loading import build_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request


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
    plan: BenchmarkPlan, spec: ModelSpec, options: EngineOptions
) -> dict[str, EngineTiming]:
    engine = build_engine(random_model(spec, options), options)
    _time(engine, [replace(request, max_tokens=4) for request in plan.backlog(spec, seed=2)[:32]])
    return {
        "backlog": _time(engine, plan.backlog(spec)),
        "single stream": _time(engine, plan.single_stream(spec)),
    }


def _time(engine: Engine, requests: list[Request]) -> EngineTiming:
    tokens = steps = 0
    with measuring(engine.model.backend.device) as measurement:
        for request in requests:
            engine.add(request)
        while engine.has_work:
            outputs = engine.step()
            tokens, steps = tokens + len(outputs), steps + bool(outputs)
    values, flops = minimum_work(engine.model.spec, requests, steps)
    return EngineTiming(tokens, measurement, values * engine.model.backend.dtype.itemsize, flops)


def minimum_work(spec: ModelSpec, requests: list[Request], steps: int) -> tuple[int, int]:
    """Return how many weight and KV cache values the requests must read, and their FLOPs.

    The weights are read once per step. Padding and recomputation are not counted.
    """
    head = spec.vocab_size * spec.hidden_size
    layers = spec.num_parameters - head * (1 if spec.tied_embeddings else 2)
    values, flops = steps * (layers + head), 0
    for request in requests:
        prompt, computed = len(request.prompt), len(request.prompt) + request.max_tokens - 1
        values += sum(range(prompt, computed + 1)) * spec.kv_values_per_token
        attention = 4 * spec.num_layers * spec.num_heads * spec.head_dim * sum(range(computed + 1))
        flops += 2 * layers * computed + 2 * head * request.max_tokens + attention
    return values, flops
