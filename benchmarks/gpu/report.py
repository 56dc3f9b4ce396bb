"""Every check, then every timing, each printed as it ends."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

from packaging.version import Version

from benchmarks.gpu.check import check
from benchmarks.gpu.generate import time_generate
from benchmarks.gpu.meters import Limits, measure_limits
from benchmarks.gpu.plan import Plan
from benchmarks.gpu.throughput import Timing, time_engine
from benchmarks.gpu.trials import Trials
from gpu_worker.engine.hardware.devices import devices_for
from gpu_worker.engine.options import BackendName

say = partial(print, flush=True)


def report(plan: Plan, trials: Trials) -> None:
    device = devices_for(plan.options)[0]
    limits = trials.run("limits", partial(measure_limits, device, plan.product_size))
    if limits:
        say(
            f"{limits.name}, torch {version('torch')}: copies {limits.bytes_per_second / 1e9:,.0f} "
            f"GB/s, multiplies at {limits.flops / 1e12:,.2f} TFLOP/s"
        )
    backends = list(_backends(plan))
    cases = [
        (shape, spec, replace(plan.options, backend=backend))
        for shape, spec in plan.shapes.items()
        for backend in backends
    ]
    for shape, spec, options in cases:
        for graphs in (False,) if options.backend == "reference" else (False, True):
            name = f"{shape} {options.backend}, graphs {'on' if graphs else 'off'}"
            trial = partial(check, plan, spec, replace(options, cuda_graphs=graphs))
            if summary := trials.run(name, trial):
                say(f"passed {name}: {summary}")

    best: dict[str, float] = {}
    for shape, spec, options in cases:
        name = f"{shape} {options.backend}"
        if timings := trials.run(f"{name}, timing", partial(time_engine, plan, spec, options)):
            best[shape] = max(best.get(shape, 0), timings["backlog"].tokens_per_second)
            for workload, timing in timings.items():
                say(f"{name}, {workload}: {_figures(timing, limits)}")
    for shape, spec in plan.shapes.items():
        if result := trials.run(f"{shape} generate", partial(time_generate, plan, spec)):
            size, rate = result
            ratio = f"; ours is {best[shape] / rate:.2f} times that" if shape in best else ""
            say(f"{shape} generate, batch of {size}: {rate:,.0f} tokens/s{ratio}")


def _backends(plan: Plan) -> Iterator[BackendName]:
    if plan.options.device != "cpu":
        yield "triton"
        if find_spec("flash_attn"):
            yield "flash"
        else:
            say("skipped flash: flash-attn is not installed")
    elif _can_interpret():
        yield "triton"
    else:
        say("skipped triton: interpreting it needs Triton 3.7.1, or Triton 3.6 and NumPy below 2.4")
        yield "reference"


def _can_interpret() -> bool:
    return bool(find_spec("triton")) and (
        Version(version("triton")) >= Version("3.7.1") or Version(version("numpy")) < Version("2.4")
    )


def _figures(timing: Timing, limits: Limits | None) -> str:
    seconds, busy = timing.reading.seconds, timing.reading.busy
    parts = [f"{timing.tokens_per_second:,.0f} tokens/s in {seconds:.1f} s"]
    parts.append("busy share not measured" if busy is None else f"{busy:.0%} busy")
    if limits:
        parts.append(f"{timing.bytes_read / seconds / limits.bytes_per_second:.0%} of bandwidth")
        parts.append(f"{timing.flops / seconds / limits.flops:.0%} of compute")
    return ", ".join(parts)
