"""Times a workload through `headrace run` and on the bare engine, alternating between the two.

`headrace run` is timed from the moment its model has loaded until its process exits.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def time_run(workload: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "headrace", "run", str(workload)]
        command += ["--output", f"{folder}/out"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
            starts = [time.perf_counter() for line in run.stderr or () if " Serving " in line]
        if run.returncode:
            sys.exit(f"headrace run ended with status {run.returncode}")
        return time.perf_counter() - starts[0]


def time_engine(workload: Path) -> float:
    command = [sys.executable, "-m", "benchmarks.engine", str(workload)]
    return float(json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--pairs", type=int, default=5)
    arguments, ratios = parser.parse_args(), []
    for _ in range(arguments.pairs):
        engine, run = time_engine(arguments.workload), time_run(arguments.workload)
        ratios.append(run / engine)
        print(json.dumps({"engine_seconds": engine, "run_seconds": round(run, 2)}), flush=True)
    print(json.dumps({"median_ratio": round(statistics.median(ratios), 3)}))


if __name__ == "__main__":
    main()
