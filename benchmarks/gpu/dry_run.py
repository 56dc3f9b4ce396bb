"""Counts what a step asks of a GPU, without one: its launches, its syncs and the host's time."""

from dataclasses import dataclass, replace

from benchmarks.gpu.host_time import host_milliseconds
from benchmarks.gpu.meta_device import LaunchCounter, meta_engine, pretending
from benchmarks.gpu.plan import ANSWER_TOKENS, PROMPT_TOKENS, BenchmarkModel
from benchmarks.gpu.steady_backlog import SteadyBacklog
from gpu_worker.engine.options import EngineOptions, StepLimits
from gpu_worker.engine.request import Request

LIMITS = StepLimits(256, 8192, 128)


@dataclass(frozen=True)
class StepCounts:
    launches: int
    syncs: int


def count_step(model: BenchmarkModel, *, cuda_graphs: bool) -> StepCounts:
    """Count a step in which 255 sequences decode, and one more is prefilled."""
    options = model.options(EngineOptions(cuda_graphs=cuda_graphs))
    request = Request("", [1], ANSWER_TOKENS, model.sampling, priority=2)
    with pretending(model.spec.vocab_size) as work:
        engine = meta_engine(model.spec, options, LIMITS)
        for number in range(LIMITS.sequences - 1):
            engine.add(replace(request, id=str(number)))
        engine.step()
        engine.add(replace(request, prompt=[2] * PROMPT_TOKENS))
        work.launches.clear()
        work.syncs = 0
        with LaunchCounter(work):
            engine.step()
    return StepCounts(work.launches.total(), work.syncs)


def describe_step(model: BenchmarkModel) -> str:
    eager, recorded = (count_step(model, cuda_graphs=each) for each in (False, True))
    with pretending(model.spec.vocab_size) as work:
        engine = meta_engine(model.spec, model.options(EngineOptions()), LIMITS)
        backlog = SteadyBacklog(engine, model.sampling, PROMPT_TOKENS, ANSWER_TOKENS)
        milliseconds = host_milliseconds(engine, backlog, work)
        work.launches.clear()
        steps = sum(1 for _ in backlog.run(LIMITS.sequences))
    return (
        f"{recorded.launches} launches with graphs and {eager.launches} without, "
        f"{recorded.syncs + eager.syncs} syncs, {milliseconds:.2f} ms of host time; "
        f"{work.launches['graph'] / steps:.0%} of steps replay a graph"
    )
