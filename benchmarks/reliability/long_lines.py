"""Times high jobs while a low batch of over-long lines is ingested, waits and fails.

The model is a copy whose config allows a context of 131,072 tokens. Any other options are passed to
`headrace serve`. Memory is the peak RSS that Linux records for each process.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.cluster import status_mib
from benchmarks.service import SERVE, started, wait_for_batch, wait_for_job
from benchmarks.workload import MODEL, Body
from gpu_worker.runtime.model_source import ModelSource

# The KV cache is large enough for one whole context of the default model.
CONTEXT, KV_CACHE_MB, ENDPOINT = 131_072, 3072, "/v1/chat/completions"
IDLE_JOBS, PAUSE_SECONDS = 20, 0.2
# The lines take turns at repeating each of these.
UNITS = [
    "The water ran down the channel to the wheel. ",
    "millweir",
    "日本の川は短い。",
    "a",
    "0123456789",
]


def chat(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1, "temperature": 0}


def link_model(model: str, folder: Path) -> None:
    source = ModelSource.parse(model).fetch(lambda _: None)
    folder.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    config = json.loads((source / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))


def write_lines(file: Path, lines: int, line_bytes: int) -> None:
    with file.open("w", encoding="utf-8") as out:
        for number in range(lines):
            unit = UNITS[number % len(UNITS)]
            body = chat(f"{number} {unit * (line_bytes // len(unit.encode()))}")
            print(json.dumps({"custom_id": number, "body": body}, ensure_ascii=False), file=out)


@contextlib.contextmanager
def serving(folder: Path, options: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [*SERVE, "--model", f"long={folder / 'model'}", "--data-dir", str(folder / "data")]
    command += ["--max-context", str(CONTEXT), "--kv-cache-mb", str(KV_CACHE_MB), *options]
    with (folder / "log").open("w") as log:
        try:
            with started(command, stderr=log.fileno()) as (client, pid):
                yield client, psutil.Process(pid)
        finally:
            print((folder / "log").read_text(), end="", file=sys.stderr)


def time_high_job(client: httpx.Client) -> tuple[float, float]:
    """Return the seconds from sending a job until it starts, and until its result is back."""
    time.sleep(PAUSE_SECONDS)
    sent_at = time.time()
    request = {"body": chat("Name a river."), "priority": "high"}
    job = wait_for_job(client, client.post("/v1/jobs", json=request).raise_for_status().json())
    if job["status"] != "completed":
        raise RuntimeError(f"A high job is {job['status']}: {job['error']}")
    return job["started_at"] - sent_at, time.time() - sent_at


def summarize(times: list[tuple[float, float]]) -> Body:
    return {"jobs": len(times)} | {
        name: {"median": round(statistics.median(seconds), 3), "worst": round(max(seconds), 3)}
        for name, seconds in zip(("start", "finish"), zip(*times, strict=True), strict=True)
    }


def run_batch(client: httpx.Client, file: Path) -> Body:
    start = time.perf_counter()
    with file.open("rb") as content:
        upload = client.post("/v1/files", data={"purpose": "batch"}, files={"file": content})
    uploaded = time.perf_counter()
    request = {"input_file_id": upload.raise_for_status().json()["id"], "endpoint": ENDPOINT}
    batch = client.post("/v1/batches", json=request | {"priority": "low"}).raise_for_status().json()
    batch = wait_for_batch(client, batch)
    seconds = time.perf_counter() - uploaded
    if batch["status"] != "completed" or not batch["error_file_id"]:
        raise RuntimeError(f"The batch went wrong: {batch}")
    errors = client.get(f"/v1/files/{batch['error_file_id']}/content").raise_for_status()
    return {
        "upload_seconds": round(uploaded - start, 1),
        "batch_seconds": round(seconds, 1),
        "errors": Counter(json.loads(line)["error"]["code"] for line in errors.iter_lines()),
    }


def memory_mib(server: psutil.Process, field: str) -> dict[str, int]:
    (engine,) = (child for child in server.children() if "spawn_main" in " ".join(child.cmdline()))
    return {"serve": status_mib(server.pid, field), "engine": status_mib(engine.pid, field)}


def measure(folder: Path, options: list[str]) -> Body:
    with serving(folder, options) as (client, server), ThreadPoolExecutor(1) as background:
        ready = memory_mib(server, "VmRSS")
        for process in (server, *server.children()):
            # This resets the peak, which would otherwise be that of loading the model.
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        time_high_job(client)
        idle = [time_high_job(client) for _ in range(IDLE_JOBS)]
        batch = background.submit(run_batch, client, folder / "lines.jsonl")
        loaded = [time_high_job(client)]
        while not batch.done():
            loaded.append(time_high_job(client))
        peak = memory_mib(server, "VmHWM")
        return {
            "idle_seconds": summarize(idle),
            "loaded_seconds": summarize(loaded),
            "ready_mib": ready,
            "peak_mib_beyond_ready": {name: peak[name] - ready[name] for name in ready},
            "engine_restarts": (folder / "log").read_text().count("The engine ended"),
            **batch.result(),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.reliability.long_lines", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--line-bytes", type=int, default=7_000_000)
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        link_model(arguments.model, (folder := Path(name)) / "model")
        write_lines(folder / "lines.jsonl", arguments.lines, arguments.line_bytes)
        print(json.dumps({"lines": arguments.lines, **measure(folder, options)}))


if __name__ == "__main__":
    main()
