"""Checks each GPU backend against the PyTorch reference, and times it, using random weights.

The benchmark needs torch, Triton and transformers, but no network, C++ extension or service.
Without a GPU, it counts what a step would ask of one, and simulates how many sequences would fit.
"""

import argparse
import os
import sys
from dataclasses import replace

import torch

from benchmarks.gpu.isolation import IsolatedRunner
from benchmarks.gpu.plan import FULL, SMOKE, BenchmarkPlan
from benchmarks.gpu.suite import run_suite


def report_without_gpu(plan: BenchmarkPlan) -> None:
    # These import Triton's kernels, which --smoke must not do before it turns on the interpreter.
    from benchmarks.gpu.capacity import describe_capacities
    from benchmarks.gpu.dry_run import LIMITS, describe_step

    print(f"There is no GPU, so nothing is checked. A step of {LIMITS.sequences} sequences has:")
    for name, model in plan.models.items():
        print(f"{name}: {describe_step(model)}", flush=True)
    print("In simulation:", *describe_capacities(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="Run tiny shapes on the CPU")
    parser.add_argument("--shape", choices=FULL.models, help="Run only this model shape")
    parser.add_argument("--seconds", type=float, default=1800, help="Cases unfinished by then fail")
    arguments = parser.parse_args()
    plan = FULL
    if arguments.smoke:
        plan, os.environ["TRITON_INTERPRET"] = SMOKE, "1"
    elif arguments.shape:
        plan = replace(FULL, models={arguments.shape: FULL.models[arguments.shape]})
    if not (arguments.smoke or torch.cuda.device_count()):
        report_without_gpu(plan)
        return
    runner = IsolatedRunner(
        total_seconds=arguments.seconds,
        case_seconds=arguments.seconds * 0.4,
        preload=[run_suite.__module__],
    )
    run_suite(plan, runner)
    if runner.failures:
        sys.exit(f"Failed: {'; '.join(runner.failures)}")


if __name__ == "__main__":
    main()
