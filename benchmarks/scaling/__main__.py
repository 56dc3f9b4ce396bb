"""Prints each scaling rule's share of on-time jobs and its worker-hours, per traffic pattern.

The share is relative to the jobs that an always-on, full-size fleet finishes on time. The
baseline rule scales on queue length. For each pattern it is given, with hindsight, the cheapest
jobs-per-worker threshold whose share reaches 99%.
"""

import argparse
import json

from benchmarks.scaling.fleet_simulation import (
    full_fleet_rule,
    headrace_rule,
    replay,
    threshold_rule,
)
from benchmarks.scaling.traffic import TRAFFIC, Arrivals

GOAL = 0.99
JOBS_PER_WORKER_THRESHOLDS = range(20, 1001, 20)


def compare(arrivals: Arrivals, thresholds: range = JOBS_PER_WORKER_THRESHOLDS) -> dict[str, float]:
    possible = replay(arrivals, full_fleet_rule).jobs_in_time
    headrace = replay(arrivals, headrace_rule())
    tried = {threshold: replay(arrivals, threshold_rule(threshold)) for threshold in thresholds}
    adequate = [
        threshold for threshold, each in tried.items() if each.jobs_in_time >= GOAL * possible
    ]
    best = min(adequate, key=lambda threshold: tried[threshold].worker_hours)
    return {
        "in_time": round(headrace.jobs_in_time / possible, 4),
        "worker_hours": round(headrace.worker_hours, 2),
        "best_threshold": best,
        "its_in_time": round(tried[best].jobs_in_time / possible, 4),
        "its_worker_hours": round(tried[best].worker_hours, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    for name, traffic in TRAFFIC.items():
        print(json.dumps({"traffic": name} | compare(traffic.draw(seed))), flush=True)


if __name__ == "__main__":
    main()
