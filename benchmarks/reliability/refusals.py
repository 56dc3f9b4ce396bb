"""Times how fast the service refuses input that exceeds its default size and count limits.

A resource limit lets each service process grow by only `MEMORY_HEADROOM` bytes, so the benchmark
fails if the service buffers a huge input.
"""

import contextlib
import itertools
import json
import resource
import select
import socket
import time
from collections.abc import Iterable, Iterator

import psutil
import psycopg

from benchmarks.cluster import Cluster
from benchmarks.workload import MODEL, WARM_UP, Body
from jobs.model.limits import Limits

MEMORY_HEADROOM = 192 * 2**20
LIMITS = Limits()
LINE = b'{"custom_id": 1, "body": {}}\n'
TOO_DEEP = b"[" * LIMITS.max_json_depth + b"]" * LIMITS.max_json_depth
MANY_VALUES = b"{}," * (LIMITS.max_request_bytes // 3 - 100)
FILL_QUEUE = """
    INSERT INTO jobs (
        id, tenant, created_at, endpoint, model, priority, status, attempts, metadata, body)
    SELECT 'job_' || md5(n::text), 'default', 0, '/v1/completions', %s, 1, 'queued', 0, '{}', '{}'
    FROM generate_series(1, %s) AS n"""


def time_refusals(cluster: Cluster) -> Body:
    client, seconds = cluster.client, {}
    for process in cluster.processes.values():
        cap = psutil.Process(process.pid).memory_info().data + MEMORY_HEADROOM
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))

    @contextlib.contextmanager
    def timing(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] = round(time.perf_counter() - start, 3)

    def send(name: str, status: int, start: str, more: Iterable[bytes] = ()) -> None:
        """Send a raw HTTP request, stopping early if the server responds, and check the status."""
        address = "127.0.0.1", client.base_url.port
        with timing(name), socket.create_connection(address) as connection:
            with contextlib.suppress(ConnectionError):
                for data in itertools.chain([start.encode()], more):
                    connection.sendall(data)
                    if select.select([connection], [], [], 0)[0]:
                        break
            _expect(name, connection.recv(12).split()[1], b"%d" % status)

    def post(name: str, code: str, content: bytes) -> None:
        with timing(name):
            _expect(name, client.post("/v1/jobs", content=content).json()["error"]["code"], code)

    def validate(name: str, code: str, content: bytes) -> None:
        file = client.post("/v1/files", data={"purpose": "batch"}, files={"file": content}).json()
        request = {"input_file_id": file["id"], "endpoint": "/v1/completions"}
        with timing(name):
            batch = client.post("/v1/batches", json=request).json()
            batch = client.get(f"/v1/batches/{batch['id']}?wait=60").json()
        _expect(name, batch["errors"]["data"][0]["code"], code)

    head, spaces = "HTTP/1.1\r\nHost: localhost\r\n", b" " * 2**16
    chunks = itertools.repeat(b"10000\r\n%b\r\n" % spaces)
    form = "Content-Type: multipart/form-data; boundary=x\r\n"
    send("endless head", 400, f"GET / {head}Name: x", itertools.repeat(spaces))
    send("endless request", 413, f"POST /v1/jobs {head}Transfer-Encoding: chunked\r\n\r\n", chunks)
    send("long request", 413, f"POST /v1/jobs {head}Content-Length: {2**23 + 1}\r\n\r\n")
    send("large file", 413, f"POST /v1/files {head}{form}Content-Length: {2**33 + 2**17}\r\n\r\n")
    post("nested throughout", "request_too_deep", b"[" * LIMITS.max_request_bytes)
    post("nested at its end", "request_too_deep", b'{"a":[%b%b]}' % (MANY_VALUES, TOO_DEEP))
    validate("long line", "line_too_long", b"x" * 8 * LIMITS.max_request_bytes)
    validate("many requests", "too_many_requests", LINE * (LIMITS.max_batch_requests + 1))
    validate("many faults", "invalid_json_line", b"null\n" * LIMITS.max_batch_requests)
    with psycopg.connect(cluster.database_url) as connection:
        connection.execute(FILL_QUEUE, [MODEL, LIMITS.max_waiting_jobs])
    post("many waiting", "too_many_waiting_jobs", json.dumps({"body": WARM_UP}).encode())
    return {"seconds": seconds, "peak_mib": cluster.peak_mib()}


def _expect(name: str, found: object, expected: object) -> None:
    if found != expected:
        raise RuntimeError(f"{name}: expected {expected!r}, and got {found!r}")
