"""Times workloads through the service beside busy processes, with all threads and with one.

Each round times every setting once, and the medians are printed. Other options go to the service.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks.service import measure
from benchmarks.workload import Body, read_bodies

# Each setting is the number of busy processes, and the engine's threads (None for its default).
SETTINGS = ((0, None), (1, None), (4, None), (4, 1))
# A busy process ends by itself once this benchmark has.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN])).kill)
        yield


def time_beside(bodies: list[Body], options: list[str], busy: int, threads: int | None) -> float:
    with patch.dict(os.environ, {"OMP_NUM_THREADS": str(threads)} if threads else {}):
        return measure(bodies, options, busy_processes(busy))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, options = parser.parse_known_args()
    for workload in arguments.workloads:
        bodies, runs = read_bodies(workload), defaultdict(list)
        for setting in SETTINGS * arguments.rounds:
            runs[setting].append(round(time_beside(bodies, options, *setting), 2))
        for (busy, threads), seconds in runs.items():
            result = {"workload": workload.stem, "busy": busy, "threads": threads or "all"}
            print(json.dumps(result | {"seconds": statistics.median(seconds), "runs": seconds}))


if __name__ == "__main__":
    main()
