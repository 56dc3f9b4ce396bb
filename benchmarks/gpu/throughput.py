"""Times our engine, and counts the least that its steps had to read and compute."""

from dataclasses import dataclass, replace

from benchmarks.gpu.check import random_model
from benchmarks.gpu.meters import Reading, measuring
from benchmarks.gpu.plan import Plan
from gpu_worker.engine.config.spec import ModelSpec
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.loading import build_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request


@dataclass(frozen=True)
class Timing:
    output_tokens: int
    reading: Reading
    bytes_read: int
    flops: int

    @property
    def tokens_per_second(self) -> float:
        return self.output_tokens / self.reading.seconds


def time_engine(plan: Plan, spec: ModelSpec, options: EngineOptions) -> dict[str, Timing]:
    engine = build_engine(random_model(spec, options), options)
    _time(engine, [replace(request, max_tokens=4) for request in plan.backlog(spec, seed=2)[:32]])
    return {
        "backlog": _time(engine, plan.backlog(spec)),
        "single stream": _time(engine, plan.single_stream(spec)),
    }


def _time(engine: Engine, requests: list[Request]) -> Timing:
    tokens = steps = 0
    with measuring(engine.model.backend.device) as reading:
        for request in requests:
            engine.add(request)
        while engine.has_work:
            outputs = engine.step()
            tokens, steps = tokens + len(outputs), steps + bool(outputs)
    values, flops = least_work(engine.model.spec, requests, steps)
    return Timing(tokens, reading, values * engine.model.backend.dtype.itemsize, flops)


def least_work(spec: ModelSpec, requests: list[Request], steps: int) -> tuple[int, int]:
    """The values read and the operations done. Padding and recomputation do not count."""
    head = spec.vocab_size * spec.hidden_size
    layers = spec.num_parameters - head * (1 if spec.tied_embeddings else 2)
    values, flops = steps * (layers + head), 0
    for request in requests:
        prompt, computed = len(request.prompt), len(request.prompt) + request.max_tokens - 1
        values += sum(range(prompt, computed + 1)) * spec.kv_values_per_token
        attention = 4 * spec.num_layers * spec.num_heads * spec.head_dim * sum(range(computed + 1))
        flops += 2 * layers * computed + 2 * head * request.max_tokens + attention
    return values, flops
