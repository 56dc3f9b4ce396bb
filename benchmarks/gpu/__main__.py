"""Checks each GPU backend against the reference, and then times it, on models with random weights.

It needs torch, Triton and transformers: no network, no built extension, no service.
"""

import argparse
import os
import sys
from dataclasses import replace

from benchmarks.gpu.plan import FULL, SMOKE
from benchmarks.gpu.report import report
from benchmarks.gpu.trials import Trials
from gpu_worker.engine.errors import SetupError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny shapes, on the CPU")
    parser.add_argument("--shape", choices=FULL.shapes, help="only this one")
    parser.add_argument("--seconds", type=float, default=450, help="then what is left fails")
    arguments = parser.parse_args()
    plan = FULL
    if arguments.smoke:
        plan, os.environ["TRITON_INTERPRET"] = SMOKE, "1"
    elif arguments.shape:
        plan = replace(FULL, shapes={arguments.shape: FULL.shapes[arguments.shape]})
    trials = Trials(seconds_in_all=arguments.seconds, seconds_each=arguments.seconds * 0.4)
    try:
        report(plan, trials)
    except SetupError as error:
        sys.exit(f"{str(error).removesuffix(', or use --device cpu')}, or use --smoke")
    if trials.failures:
        sys.exit(f"Failed: {'; '.join(trials.failures)}")


if __name__ == "__main__":
    main()
