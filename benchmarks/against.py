"""Compares the service's speed in this checkout and in another, alternating between the two."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path


def time_in(checkout: Path, workload: Path) -> float:
    command = [".venv/bin/python", "-m", "benchmarks.service", str(workload.resolve())]
    output = subprocess.check_output(command, cwd=checkout, stderr=subprocess.DEVNULL)
    return float(json.loads(output)["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="Another checkout, with its own .venv")
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        pairs = [
            [time_in(checkout, workload) for checkout in (arguments.other, Path.cwd())]
            for _ in range(arguments.pairs)
        ]
        ratio = round(statistics.median(current / other for other, current in pairs), 3)
        print(json.dumps({"workload": workload.stem, "ratio": ratio, "pairs": pairs}), flush=True)


if __name__ == "__main__":
    main()
