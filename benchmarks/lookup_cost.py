"""Times workloads on two bare engines, with prompt lookup and without.

The one that is behind takes the next step, so a noisy machine slows both alike.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.engine import Bench
from benchmarks.workload import WARM_UP, Body, read_bodies
from gpu_worker.engine.options import EngineOptions


@dataclass
class Racer:
    bench: Bench
    seconds: float = 0
    rows: int = 0  # computed and kept

    def step(self) -> None:
        engine, start = self.bench.engine, time.perf_counter()
        outputs = engine.step()
        self.seconds += time.perf_counter() - start
        guessed = len(outputs) - len({output.request_id for output in outputs})
        self.rows += engine.scheduler.turns.spent.total() + guessed


def race(bodies: list[Body]) -> list[float]:
    racers = [
        Racer(Bench(bodies[0]["model"], EngineOptions(prompt_lookup=on))) for on in (True, False)
    ]
    for racer in racers:
        racer.bench.run([WARM_UP])
        for request in racer.bench.requests(bodies):
            racer.bench.engine.add(request)
    while running := [racer for racer in racers if racer.bench.engine.has_work]:
        min(running, key=lambda racer: racer.rows).step()
    return [round(racer.seconds, 2) for racer in racers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--temperature", type=float, default=0, help="At 1, most guesses miss")
    arguments = parser.parse_args()
    for file in arguments.workloads:
        sampling = {"temperature": arguments.temperature, "seed": 0}
        on, off = race([body | sampling for body in read_bodies(file)])
        result = {"workload": file.stem, "with": on, "without": off, "ratio": round(on / off, 3)}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
