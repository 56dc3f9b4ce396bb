"""Times a workload on llama-server: sent straight to it, and as a batch through `headrace serve`.

Each run gets a new server. Options that this command does not know are passed to llama-server.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.service import run_batch, serving, started
from benchmarks.workload import WARM_UP, Body, read_bodies

CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def llama_server(command: list[str]) -> Iterator[httpx.Client]:
    with started(command, "/health", stderr=subprocess.DEVNULL) as (client, _):
        client.timeout = httpx.Timeout(900)
        client.post(CHAT, json=WARM_UP).raise_for_status()
        yield client


def time_straight(server: httpx.Client, bodies: list[Body], concurrency: int) -> tuple[float, int]:
    """Send the bodies in their own order, and return the seconds and the tokens generated."""

    def complete(body: Body) -> int:
        reply = server.post(CHAT, json=body).raise_for_status().json()
        return int(reply["usage"]["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        tokens = sum(pool.map(complete, bodies))
    return time.perf_counter() - start, tokens


def time_through(server: httpx.Client, bodies: list[Body]) -> tuple[float, int]:
    """Return the seconds from the file's upload to the batch's end, and the tokens generated."""
    with serving(["--model", f"{bodies[0]['model']}={server.base_url}"]) as client:
        start = time.perf_counter()
        batch = run_batch(client, bodies, CHAT)
        return time.perf_counter() - start, batch["usage"]["output_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--server", default="llama-server")
    parser.add_argument("--concurrency", type=int, nargs="+", required=True)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, options = parser.parse_known_args()
    bodies = read_bodies(arguments.workload)
    times: dict[int | str, list[float]] = {way: [] for way in (*arguments.concurrency, "headrace")}
    token_counts = set()
    for _ in range(arguments.repeats):
        for way in times:
            with llama_server([arguments.server, *options]) as server:
                if isinstance(way, int):
                    seconds, tokens = time_straight(server, bodies, way)
                else:
                    seconds, tokens = time_through(server, bodies)
            times[way].append(round(seconds, 1))
            token_counts.add(tokens)
    if len(token_counts) > 1:
        raise RuntimeError(f"The runs generated different numbers of tokens: {token_counts}")
    *straight, through = map(statistics.median, times.values())
    ratio = round(through / min(straight), 3)
    print(json.dumps({"workload": arguments.workload.stem, "ratio": ratio, "seconds": times}))


if __name__ == "__main__":
    main()
