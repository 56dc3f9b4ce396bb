"""Times a workload through a new `headrace serve`, from the first submit to the last result.

The time excludes loading the model and one warm-up job. Options are passed to `headrace serve`.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import httpx

from benchmarks.workload import WARM_UP, Body, figures, read_bodies

SERVE = [sys.executable, "-m", "headrace", "serve"]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def connect(
    port: int, server: subprocess.Popen[bytes], probe: str = "/readyz"
) -> Iterator[httpx.Client]:
    """Wait until the server is ready and yield a client for it. Exit if the server dies first."""
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=90, trust_env=False) as client:
        while not _is_ready(client, probe):
            if server.poll() is not None:
                sys.exit(server.returncode)
            time.sleep(0.2)
        yield client


@contextlib.contextmanager
def started(
    command: list[str], probe: str = "/readyz", stderr: int | None = None
) -> Iterator[tuple[httpx.Client, int]]:
    """Run a server's command on a free port, and yield a client for it and its process id."""
    port = free_port()
    with subprocess.Popen([*command, "--port", str(port)], stderr=stderr) as server:
        try:
            with connect(port, server, probe) as client:
                yield client, server.pid
        finally:
            server.terminate()


@contextlib.contextmanager
def serving(options: list[str]) -> Iterator[httpx.Client]:
    with (
        tempfile.TemporaryDirectory() as folder,
        started([*SERVE, *options, "--data-dir", folder]) as (client, _),
    ):
        yield client


def _is_ready(client: httpx.Client, probe: str) -> bool:
    try:
        return client.get(probe).is_success
    except httpx.ConnectError:
        return False


def run(client: httpx.Client, bodies: list[Body]) -> int:
    """Run each body as a job, and return the total number of tokens generated."""
    return sum(result["usage"]["completion_tokens"] for result in results(client, bodies))


def results(client: httpx.Client, bodies: list[Body]) -> Iterator[Body]:
    jobs = [client.post("/v1/jobs", json={"body": b}).raise_for_status().json() for b in bodies]
    for submitted in jobs:
        job = wait_for_job(client, submitted)
        if job["status"] != "completed":
            sys.exit(f"A job is {job['status']}: {job['error']}")
        yield job["result"]


def wait_for_job(client: httpx.Client, job: Body) -> Body:
    """Return the job once it has ended."""
    while job["finished_at"] is None:
        job = client.get(f"/v1/jobs/{job['id']}?wait=60").raise_for_status().json()
    return job


def wait_for_batch(client: httpx.Client, batch: Body) -> Body:
    """Return the batch once it is neither validating nor in progress."""
    while batch["status"] in ("validating", "in_progress"):
        batch = client.get(f"/v1/batches/{batch['id']}?wait=60").raise_for_status().json()
    return batch


def start_batch(client: httpx.Client, bodies: list[Body], endpoint: str) -> Body:
    file = "".join(f"{json.dumps({'custom_id': n, 'body': b})}\n" for n, b in enumerate(bodies))
    upload = client.post("/v1/files", data={"purpose": "batch"}, files={"file": file.encode()})
    request = {"input_file_id": upload.raise_for_status().json()["id"], "endpoint": endpoint}
    batch: Body = client.post("/v1/batches", json=request).raise_for_status().json()
    return batch


def run_batch(client: httpx.Client, bodies: list[Body], endpoint: str) -> Body:
    """Run the bodies as one batch and return it. Raise an error unless every line completes."""
    batch = wait_for_batch(client, start_batch(client, bodies, endpoint))
    if batch["request_counts"]["completed"] != len(bodies):
        raise RuntimeError(f"The batch went wrong: {batch}")
    return batch


def batch_results(client: httpx.Client, bodies: list[Body], endpoint: str) -> list[Body]:
    """Run the bodies as one batch, and download each one's result."""
    batch = run_batch(client, bodies, endpoint)
    output = client.get(f"/v1/files/{batch['output_file_id']}/content").raise_for_status()
    return [json.loads(line)["response"]["body"] for line in output.iter_lines()]


def measure(
    bodies: list[Body], options: list[str], beside: AbstractContextManager[object] | None = None
) -> tuple[float, int]:
    """Run the bodies on a new server, and return the elapsed seconds and the tokens generated.

    The context `beside` is entered once the server has warmed up.
    """
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(serving(["--model", bodies[0]["model"], *options]))
        run(client, [WARM_UP])
        stack.enter_context(beside or contextlib.nullcontext())
        start = time.perf_counter()
        tokens = run(client, bodies)
        return time.perf_counter() - start, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    arguments, options = parser.parse_known_args()
    seconds, tokens = measure(read_bodies(arguments.workload), options)
    print(json.dumps(figures("service", arguments.workload, seconds, tokens)))


if __name__ == "__main__":
    main()
