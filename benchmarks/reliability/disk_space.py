"""Measures how the data folder of `headrace serve` shrinks after a large deletion from SQLite.

It deletes an input file, and then the output of a batch, which a simulated server has answered.
Meanwhile it submits jobs, to show how long other writes wait.
"""

import argparse
import contextlib
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from benchmarks.service import SERVE, run_batch, started
from benchmarks.workload import Body

MODEL, MB = "simulated", 10**6
LONG, SHORT = "long", "short"
# The folder counts as back once it is at most this many times its earlier size.
BACK = 1.1
SAMPLE_SECONDS, SUBMIT_SECONDS, GIVE_UP_SECONDS = 0.02, 0.5, 300


@contextlib.contextmanager
def upstream(answer_bytes: int) -> Iterator[str]:
    """Run a server that answers the prompt LONG with `answer_bytes`, and yield its URL."""

    class AnswerHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self._reply({"data": [{"id": MODEL}]})

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = "x" * (answer_bytes if body["messages"][0]["content"] == LONG else 1)
            choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
            self._reply(
                {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
            )

        def _reply(self, body: Body) -> None:
            self.send_response(200)
            self.send_header("Content-Length", str(len(content := json.dumps(body).encode())))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), AnswerHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def chat(prompt: str) -> Body:
    return {"messages": [{"role": "user", "content": prompt}]}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.iterdir())


def store_input(client: httpx.Client, size: int) -> list[str]:
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        response = client.post("/v1/files", data={"purpose": "batch"}, files={"file": file})
    return [response.raise_for_status().json()["id"]]


def store_batch(client: httpx.Client, lines: int) -> list[str]:
    batch = run_batch(client, [chat(LONG)] * lines, "/v1/chat/completions")
    return [batch["input_file_id"], batch["output_file_id"]]


def time_deletion(client: httpx.Client, folder: Path, before: int, file_ids: list[str]) -> Body:
    sizes, waits, is_over = [peak := size_of(folder)], [], threading.Event()

    def submit_jobs() -> None:
        while not is_over.is_set():
            response = client.post("/v1/jobs", json={"body": chat(SHORT)}).raise_for_status()
            waits.append(response.elapsed.total_seconds())
            is_over.wait(SUBMIT_SECONDS)

    (submitter := threading.Thread(target=submit_jobs)).start()
    start = time.monotonic()
    for file_id in file_ids:
        client.delete(f"/v1/files/{file_id}").raise_for_status()
    while sizes[-1] > BACK * before and time.monotonic() - start < GIVE_UP_SECONDS:
        time.sleep(SAMPLE_SECONDS)
        sizes.append(size_of(folder))
    seconds = time.monotonic() - start
    is_over.set()
    submitter.join()
    return {
        "before_mb": round(before / MB, 1),
        "peak_mb": round(peak / MB, 1),
        "after_mb": round(sizes[-1] / MB, 1),
        "most_over_peak": round(max(sizes) / peak, 3),
        "seconds_until_back": round(seconds, 1) if sizes[-1] <= BACK * before else None,
        "slowest_submit_seconds": round(max(waits), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="The size of each deletion")
    parser.add_argument("--answer-bytes", type=int, default=10_000, help="The size of an answer")
    arguments = parser.parse_args()
    size = arguments.megabytes * MB
    with upstream(arguments.answer_bytes) as url, tempfile.TemporaryDirectory() as name:
        options = ["--data-dir", name, "--model", f"{MODEL}={url}", "--log-level", "warning"]
        with started([*SERVE, *options]) as (client, _):
            time.sleep(2)  # The service makes its ballast after it has started.
            for deleted, store, amount in (
                ("input file", store_input, size),
                ("batch output", store_batch, size // arguments.answer_bytes),
            ):
                before = size_of(folder := Path(name))
                figures = time_deletion(client, folder, before, store(client, amount))
                print(json.dumps({"deleted": deleted, **figures}), flush=True)


if __name__ == "__main__":
    main()
