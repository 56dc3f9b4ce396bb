"""For each kind of traffic: the share of jobs in time and the worker-hours, of each rule.

The share is of the jobs that a full fleet, always on, gets done in time. Each traffic has the
threshold that serves it most cheaply, found with hindsight.
"""

import argparse
import json

from benchmarks.scaling.fleet import everything_always, our_rule, replay, threshold_rule
from benchmarks.scaling.traffic import TRAFFIC, Arrivals

GOAL = 0.99
THRESHOLDS = range(20, 1001, 20)  # jobs for each worker


def compare(arrivals: Arrivals, thresholds: range = THRESHOLDS) -> dict[str, float]:
    possible = replay(arrivals, everything_always).in_time
    ours = replay(arrivals, our_rule())
    tried = {threshold: replay(arrivals, threshold_rule(threshold)) for threshold in thresholds}
    adequate = [threshold for threshold, each in tried.items() if each.in_time >= GOAL * possible]
    best = min(adequate, key=lambda threshold: tried[threshold].worker_hours)
    return {
        "in_time": round(ours.in_time / possible, 4),
        "worker_hours": round(ours.worker_hours, 2),
        "best_threshold": best,
        "its_in_time": round(tried[best].in_time / possible, 4),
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
