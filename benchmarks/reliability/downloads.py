"""Measures how much memory it takes to download, page and list a batch with a large output.

Each line of the output holds 500 embeddings. `headrace run --url` runs the batch, and its peak is
compared with that of a run of one short line. Each other figure is the growth of a new process:
`headrace api` if there is a --broker-url, or else the whole service. The benchmark needs twice the
output's size on disk, and creates and drops its own database.
"""

import argparse
import contextlib
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from benchmarks.cluster import scratch_database
from benchmarks.service import started
from benchmarks.workload import Body

WHOLE_SERVICE = [sys.executable, "-m", "benchmarks.reliability.large_results"]
API_ALONE = [sys.executable, "-m", "headrace", "api"]
INPUTS_PER_LINE, LINE_BYTES = 500, 2_300_000
# The fields that follow a list's items fit in this many bytes.
TAIL_BYTES = 200


def memory_mib(pid: int, field: str) -> float:
    """Return VmRSS or its peak, VmHWM. Both are 0 for a process that has exited."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def peak_of_run(client: httpx.Client, folder: Path, num_lines: int, num_inputs: int) -> float:
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    line = {"url": "/v1/embeddings", "body": {"input": ["word"] * num_inputs}}
    source.write_text("".join(f"{json.dumps(line | {'custom_id': n})}\n" for n in range(num_lines)))
    options, peak = ["--output", str(output), "--url", str(client.base_url)], 0.0
    with subprocess.Popen([sys.executable, "-m", "headrace", "run", str(source), *options]) as run:
        # The peak that `wait4` reports would include this process's own, from before the exec.
        while run.poll() is None:
            peak = max(peak, memory_mib(run.pid, "VmHWM"))
            time.sleep(0.01)
    if run.returncode:
        sys.exit(run.returncode)
    output.unlink()
    return peak


def fetch(client: httpx.Client, path: str, query: Body | None = None) -> tuple[int, bytes]:
    """Read a reply without keeping it, and return its size and its last bytes."""
    size, tail = 0, b""
    with client.stream("GET", path, params=query) as response:
        for piece in response.raise_for_status().iter_raw():
            size, tail = size + len(piece), (tail + piece[-TAIL_BYTES:])[-TAIL_BYTES:]
    return size, tail


def fetch_pages(client: httpx.Client, path: str, query: Body, cursor: str) -> int:
    total = 0
    while True:
        size, tail = fetch(client, path, query)
        total, page = total + size, json.loads(b"{" + tail.rpartition(b"],")[2])
        if not page["has_more"]:
            return total
        query = query | {"after": page[cursor]}


def measure(service: list[str], reader: list[str], folder: Path, num_lines: int) -> Body:
    with started(service) as (client, _):
        while not client.get("/v1/models").json()["data"]:
            time.sleep(0.1)
        usual_peak = peak_of_run(client, folder, 1, 1)
        peak = peak_of_run(client, folder, num_lines, INPUTS_PER_LINE)
        batch = client.get("/v1/batches").json()["data"][0]
        size = client.get(file_path := f"/v1/files/{batch['output_file_id']}").json()["bytes"]
    results, lines = f"/v1/batches/{batch['id']}/results", {"batch_id": batch["id"], "limit": 100}
    reads: dict[str, Callable[[httpx.Client], int]] = {
        "download": lambda client: fetch(client, f"{file_path}/content")[0],
        "results": lambda client: fetch_pages(client, results, {"limit": 1000}, "next_cursor"),
        "jobs": lambda client: fetch_pages(client, "/v1/jobs", lines, "last_id"),
    }
    added_mib, seconds = {"run": round(peak - usual_peak, 1)}, {}
    for name, read in reads.items():
        with started(reader) as (client, pid):
            before, start = memory_mib(pid, "VmRSS"), time.perf_counter()
            if (received := read(client)) < size:
                sys.exit(f"{name}: got {received:,} bytes, and the output has {size:,}")
            seconds[name] = round(time.perf_counter() - start, 1)
            added_mib[name] = round(memory_mib(pid, "VmHWM") - before, 1)
    return {
        "lines": num_lines,
        "output_mib": size // 2**20,
        "added_mib": added_mib,
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.reliability.downloads", description=__doc__
    )
    parser.add_argument("--gib", type=float, default=2, help="The size of the output.")
    parser.add_argument("--database-url", help="postgresql://…, instead of SQLite")
    parser.add_argument("--broker-url", help="redis://…")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        options = ["--data-dir", folder]
        if server_url := arguments.database_url:
            options += ["--database-url", stack.enter_context(scratch_database(server_url))]
        if arguments.broker_url:
            options += ["--broker-url", arguments.broker_url]
        reader = API_ALONE if arguments.broker_url else WHOLE_SERVICE
        num_lines = math.ceil(arguments.gib * 2**30 / LINE_BYTES)
        figures = measure(WHOLE_SERVICE + options, reader + options, Path(folder), num_lines)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
