"""Checks each GPU backend against the PyTorch reference, and times it, using random weights.

The benchmark needs torch, Triton and transformers, but no network, C++ extension or service.
"""

import argparse
import os
import sys
from dataclasses import replace

from benchmarks.gpu.isolation import IsolatedRunner
from benchmarks.gpu.plan import FULL, SMOKE
from benchmarks.gpu.suite import run_suite
from gpu_worker.engine.errors import SetupError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="Run tiny shapes on the CPU")
    parser.add_argument("--shape", choices=FULL.shapes, help="Run only this model shape")
    parser.add_argument("--seconds", type=float, default=450, help="Cases unfinished by then fail")
    arguments = parser.parse_args()
    plan = FULL
    if arguments.smoke:
        plan, os.environ["TRITON_INTERPRET"] = SMOKE, "1"
    elif arguments.shape:
        plan = replace(FULL, shapes={arguments.shape: FULL.shapes[arguments.shape]})
    runner = IsolatedRunner(
        total_seconds=arguments.seconds,
        case_seconds=arguments.seconds * 0.4,
        preload=[run_suite.__module__],
    )
    try:
        run_suite(plan, runner)
    except SetupError as error:
        sys.exit(f"{str(error).removesuffix(', or use --device cpu')}, or use --smoke")
    if runner.failures:
        sys.exit(f"Failed: {'; '.join(runner.failures)}")


if __name__ == "__main__":
    main()
