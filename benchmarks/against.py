"""Compares the service's speed in this checkout and in another, alternating between the two.

Other options go to Headrace.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path


def time_command(checkout: Path, workload: Path, options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [".venv/bin/headrace", "run", str(workload), "--output", f"{folder}/out"]
        start = time.perf_counter()
        subprocess.run([*command, *options], cwd=checkout, capture_output=True, check=True)
        return round(time.perf_counter() - start, 2)


def time_service(checkout: Path, workload: Path, options: list[str]) -> float:
    command = [".venv/bin/python", "-m", "benchmarks.service", str(workload), *options]
    output = subprocess.check_output(command, cwd=checkout, stderr=subprocess.DEVNULL)
    return float(json.loads(output)["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="Another checkout, with its own .venv")
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument(
        "--whole-command", action="store_true", help="Time `headrace run` from start to exit"
    )
    arguments, options = parser.parse_known_args()
    timer = time_command if arguments.whole_command else time_service
    for workload in arguments.workloads:
        pairs = [
            [timer(each, workload.resolve(), options) for each in (arguments.other, Path.cwd())]
            for _ in range(arguments.pairs)
        ]
        ratio = round(statistics.median(current / other for other, current in pairs), 3)
        print(json.dumps({"workload": workload.stem, "ratio": ratio, "pairs": pairs}), flush=True)


if __name__ == "__main__":
    main()
