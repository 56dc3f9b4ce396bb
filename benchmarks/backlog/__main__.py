"""Prints each workload's time through the service beside its floor on this CPU, and beside peers.

The engine's options, and any further ones, go to `headrace serve`.
"""

import argparse
import statistics
from pathlib import Path

import torch

from benchmarks import service
from benchmarks.backlog.floor import work_for
from benchmarks.backlog.rates import Rates
from benchmarks.backlog.report import FLOOR, OURS, Seconds, plot, read_results, table
from benchmarks.engine import ENGINE_OPTIONS, Bench, options_of, serve_arguments
from benchmarks.workload import read_bodies
from gpu_worker.engine.backends.cpu.backend import CpuBackend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[ENGINE_OPTIONS])
    parser.add_argument("workloads", type=Path, nargs="+", help="Batch files")
    parser.add_argument("--runs", type=int, default=3, help="Of each, for the median")
    parser.add_argument(
        "--results",
        type=Path,
        help='Lines of {"peer", "workload", "seconds"}, where the workload is a file\'s stem. '
        "Those of benchmarks.service stand in for our runs",
    )
    parser.add_argument("--plot", type=Path, help="An image to write")
    arguments, further = parser.parse_known_args()
    options = options_of(arguments)
    flags = serve_arguments(options) + further
    known = read_results(arguments.results) if arguments.results else {}
    seconds: Seconds = {OURS: {}, FLOOR: {}}

    rates = None
    for file in arguments.workloads:
        bodies = read_bodies(file)
        runs = (service.measure(bodies, flags)[0] for _ in range(arguments.runs))
        seconds[OURS][file.stem] = known.get(OURS, {}).get(file.stem) or statistics.median(runs)
        if torch.cuda.is_available():
            continue  # benchmarks.gpu has a GPU's limits
        bench = Bench(bodies[0]["model"], options)
        model = bench.engine.model
        assert isinstance(model.backend, CpuBackend)
        rates = rates or Rates.of(model.backend)
        work = work_for(bench.requests(bodies), model.spec, model.backend)
        seconds[FLOOR][file.stem] = work.floor(rates)

    seconds |= {name: times for name, times in known.items() if name != OURS}
    print(rates or "", table(seconds), sep="\n\n")
    if arguments.plot:
        plot(seconds, arguments.plot)


if __name__ == "__main__":
    main()
