"""The memory (PSS) of `headrace serve` and its engine, idle and after a workload.

That is the API and the dispatcher too, and so more than a worker takes. Further options go to it.
"""

import argparse
import json
import re
from pathlib import Path

import psutil

from benchmarks.service import run, serving
from benchmarks.workload import read_bodies


def mebibytes() -> dict[str, int]:
    """Weights, KV cache and activations are the only memory that asks for huge pages."""
    total = tensors = 0
    for process in psutil.Process().children(recursive=True):
        maps = Path(f"/proc/{process.pid}/smaps").read_text()
        for kib, flags in re.findall(r"^Pss: +(\d+).*?^VmFlags:(.*?)$", maps, re.M | re.S):
            total += int(kib)
            tensors += int(kib) * ("hg" in flags.split())
    return {"total": total // 1024, "weights_cache_and_activations": tensors // 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    arguments, options = parser.parse_known_args()
    bodies = read_bodies(arguments.workload)
    with serving(["--model", bodies[0]["model"], *options]) as client:
        print(json.dumps({"when": "idle"} | mebibytes()), flush=True)
        run(client, bodies)
        print(json.dumps({"when": "after"} | mebibytes()))


if __name__ == "__main__":
    main()
