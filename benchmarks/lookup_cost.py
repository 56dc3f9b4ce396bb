"""Times workloads on two engines, one with prompt-lookup speculative decoding and one without.

The engine that has computed fewer tokens takes the next step, so machine noise slows both alike.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.engine import BareEngine
from benchmarks.workload import WARM_UP, Body, read_bodies
from gpu_worker.engine.options import EngineOptions


@dataclass
class TimedEngine:
    bench: BareEngine
    seconds: float = 0
    num_tokens: int = 0  # This counts the tokens computed, except rejected speculative tokens.

    def step(self) -> None:
        engine, start = self.bench.engine, time.perf_counter()
        outputs = engine.step()
        self.seconds += time.perf_counter() - start
        accepted = len(outputs) - len({output.request_id for output in outputs})
        self.num_tokens += engine.scheduler.token_budget.spent.total() + accepted


def time_both(bodies: list[Body]) -> list[float]:
    engines = [
        TimedEngine(BareEngine(bodies[0]["model"], EngineOptions(prompt_lookup=on)))
        for on in (True, False)
    ]
    for timed in engines:
        timed.bench.run([WARM_UP])
        for request in timed.bench.requests(bodies):
            timed.bench.engine.add(request)
    while running := [timed for timed in engines if timed.bench.engine.has_work]:
        min(running, key=lambda timed: timed.num_tokens).step()
    return [round(timed.seconds, 2) for timed in engines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument(
        "--temperature", type=float, default=0, help="At 1, most speculative tokens are rejected"
    )
    arguments = parser.parse_args()
    for file in arguments.workloads:
        sampling = {"temperature": arguments.temperature, "seed": 0}
        on, off = time_both([body | sampling for body in read_bodies(file)])
        result = {"workload": file.stem, "with": on, "without": off, "ratio": round(on / off, 3)}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
