"""Times each phase of one batch, from uploading its input file to downloading its output."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.batches.no_op import MODEL
from benchmarks.cluster import Cluster
from benchmarks.workload import WORDS, Body

LINE_BYTES = 1000
ENDPOINT = "/v1/chat/completions"


def lines(count: int) -> Iterator[bytes]:
    message = {"role": "user", "content": "TEXT"}
    body = {"model": MODEL, "messages": [message], "max_tokens": 1}
    form = json.dumps({"custom_id": "%08d", "method": "POST", "url": ENDPOINT, "body": body}) + "\n"
    text = (WORDS * 10)[: LINE_BYTES - len(form % 0) + len("TEXT")]
    filled = form.replace("TEXT", text).encode()
    return (filled % number for number in range(count))


def time_round_trip(cluster: Cluster, count: int) -> Body:
    client, polls = cluster.client, []
    with tempfile.TemporaryFile() as file:
        file.writelines(lines(count))
        file.seek(0)
        times = [time.perf_counter()]
        upload = client.post("/v1/files", data={"purpose": "batch"}, files={"file": file})
    times.append(time.perf_counter())
    request = {"input_file_id": upload.raise_for_status().json()["id"], "endpoint": ENDPOINT}
    batch = client.post("/v1/batches", json=request).raise_for_status().json()
    for status, pause in (("validating", 0.1), ("in_progress", 0.25)):
        while batch["status"] == status:
            time.sleep(pause)
            start = time.perf_counter()
            batch = client.get(f"/v1/batches/{batch['id']}").raise_for_status().json()
            polls.append(time.perf_counter() - start)
        times.append(time.perf_counter())
    if batch["request_counts"]["completed"] != count:
        raise RuntimeError(f"The batch went wrong: {batch}")
    with client.stream("GET", f"/v1/files/{batch['output_file_id']}/content") as download:
        for number, line in zip(range(count), download.iter_lines(), strict=True):
            if f'"custom_id":"{number:08d}"' not in line:
                raise RuntimeError(f"Line {number} is out of order: {line}")
    times.append(time.perf_counter())
    phases = zip(("upload", "ingest", "run", "download"), pairwise(times), strict=True)
    return {
        "lines": count,
        **{f"{name}_per_s": round(count / (end - start)) for name, (start, end) in phases},
        "microseconds_a_line": round((times[-1] - times[0]) / count * 1e6),
        "poll_median_ms": round(statistics.median(polls) * 1e3, 1),
        "peak_mib": cluster.peak_mib(),
    }
