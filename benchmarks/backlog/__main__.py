"""Prints the service's time on each workload, with a lower bound and other engines' times.

The lower bound ("the floor") is computed for this CPU. The engine options, and any options not
listed here, are passed to `headrace serve`.
"""

import argparse
import statistics
from pathlib import Path

import torch

from benchmarks import service
from benchmarks.backlog.floor import count_work
from benchmarks.backlog.rates import Rates
from benchmarks.backlog.report import FLOOR, HEADRACE, Seconds, plot, read_results, table
from benchmarks.engine import ENGINE_OPTIONS, BareEngine, parse_engine_options, serve_arguments
from benchmarks.workload import read_bodies
from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.models.decoder import Decoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[ENGINE_OPTIONS])
    parser.add_argument("workloads", type=Path, nargs="+", help="Batch files")
    parser.add_argument("--runs", type=int, default=3, help="Runs per workload, for the median")
    parser.add_argument(
        "--results",
        type=Path,
        help='A JSONL file of {"peer", "workload", "seconds"}, where the workload is a file stem. '
        "Lines printed by benchmarks.service are used instead of running the service",
    )
    parser.add_argument("--plot", type=Path, help="An image to write")
    arguments, other_options = parser.parse_known_args()
    options = parse_engine_options(arguments)
    flags = serve_arguments(options) + other_options
    known = read_results(arguments.results) if arguments.results else {}
    seconds: Seconds = {HEADRACE: {}, FLOOR: {}}

    rates = None
    for file in arguments.workloads:
        bodies = read_bodies(file)
        runs = (service.measure(bodies, flags)[0] for _ in range(arguments.runs))
        recorded = known.get(HEADRACE, {}).get(file.stem)
        seconds[HEADRACE][file.stem] = recorded or statistics.median(runs)
        if torch.cuda.is_available():
            continue  # The floor is for CPUs only; benchmarks.gpu measures a GPU's peak rates.
        bench = BareEngine(bodies[0]["model"], options)
        model = bench.engine.model
        assert isinstance(model, Decoder)
        assert isinstance(model.backend, CpuBackend)
        rates = rates or Rates.measure(model.backend, model.quantize)
        work = count_work(bench.requests(bodies), model)
        seconds[FLOOR][file.stem] = work.floor(rates)

    seconds |= {name: times for name, times in known.items() if name != HEADRACE}
    print(rates or "", table(seconds), sep="\n\n")
    if arguments.plot:
        plot(seconds, arguments.plot)


if __name__ == "__main__":
    main()
