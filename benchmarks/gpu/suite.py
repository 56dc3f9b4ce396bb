"""Runs all correctness checks and then all timings, and prints each result as it arrives."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

from packaging.version import Version

from benchmarks.gpu.check import check
from benchmarks.gpu.engine_timing import EngineTiming, time_engine
from benchmarks.gpu.generate import time_generate
from benchmarks.gpu.isolation import IsolatedRunner
from benchmarks.gpu.measurement import PeakRates, measure_peak_rates
from benchmarks.gpu.plan import BenchmarkPlan
from gpu_worker.engine.config.families import LLAMA
from gpu_worker.engine.hardware.devices import devices_for
from gpu_worker.engine.options import BackendName

say = partial(print, flush=True)


def run_suite(plan: BenchmarkPlan, runner: IsolatedRunner) -> None:
    device = devices_for(plan.options)[0]
    peaks = runner.run("peak rates", partial(measure_peak_rates, device, plan.matmul_size))
    if peaks:
        say(
            f"{peaks.name}, torch {version('torch')}: copies {peaks.bytes_per_second / 1e9:,.0f} "
            f"GB/s, multiplies at {peaks.flops / 1e12:,.2f} TFLOP/s"
        )
    backends = list(_backends(plan))
    cases = [
        (shape, model, replace(model.options(plan.options), backend=backend))
        for shape, model in plan.models.items()
        for backend in backends
        if backend != "flash" or model.kv_dtype == "auto"  # flash-attn reads no 8-bit cache.
    ]
    for shape, model, options in cases:
        for graphs in (False,) if options.backend == "reference" else (False, True):
            name = f"{shape} {options.backend}, graphs {'on' if graphs else 'off'}"
            case = partial(check, plan, model.spec, replace(options, cuda_graphs=graphs))
            if summary := runner.run(name, case):
                say(f"passed {name}: {summary}")

    best: dict[str, float] = {}
    for shape, model, options in cases:
        name = f"{shape} {options.backend}"
        if timings := runner.run(f"{name}, timing", partial(time_engine, plan, model, options)):
            best[shape] = max(best.get(shape, 0), timings["burst"].tokens_per_second)
            for workload, timing in timings.items():
                say(f"{name}, {workload}: {_figures(timing, peaks)}")
    for shape, model in plan.models.items():
        if model.spec.family != LLAMA or model.quantize != "none":
            continue
        if result := runner.run(f"{shape} generate", partial(time_generate, plan, model.spec)):
            size, rate = result
            ratio = f"; Headrace is {best[shape] / rate:.2f} times that" if shape in best else ""
            say(f"{shape} generate, batch of {size}: {rate:,.0f} tokens/s{ratio}")


def _backends(plan: BenchmarkPlan) -> Iterator[BackendName]:
    if plan.options.device != "cpu":
        yield "triton"
        if find_spec("flash_attn"):
            yield from ("auto", "flash")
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


def _figures(timing: EngineTiming, peaks: PeakRates | None) -> str:
    seconds, utilization = timing.measurement.seconds, timing.measurement.utilization
    parts = [f"{timing.tokens_per_second:,.0f} tokens/s in {seconds:.1f} s"]
    parts.append("busy share not measured" if utilization is None else f"{utilization:.0%} busy")
    if peaks:
        parts.append(f"{timing.bytes_read / seconds / peaks.bytes_per_second:.0%} of bandwidth")
        parts.append(f"{timing.flops / seconds / peaks.flops:.0%} of compute")
    return ", ".join(parts)
