"""Measures the delay from a job's end to its webhook's arrival, on an idle service.

Options are passed to `headrace serve`.
"""

import argparse
import json
import random
import statistics
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx

from benchmarks.service import serving
from benchmarks.workload import MODEL, WARM_UP, Body

JOBS = 100


def time_webhooks(client: httpx.Client) -> Body:
    arrivals, delays = [], []

    class ArrivalRecorder(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            arrivals.append(time.time())
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), ArrivalRecorder) as server:
        server.timeout = 60
        request = {"body": WARM_UP, "webhook_url": f"http://127.0.0.1:{server.server_port}/"}
        for _ in range(JOBS):
            # A random pause keeps the jobs from lining up with any polling interval.
            time.sleep(random.uniform(0.1, 0.2))
            job_id = client.post("/v1/jobs", json=request).raise_for_status().json()["id"]
            server.handle_request()
            delays.append(arrivals.pop() - client.get(f"/v1/jobs/{job_id}").json()["finished_at"])
    cuts = statistics.quantiles(delays, n=20)
    return {"webhook_median_ms": round(cuts[9] * 1e3), "webhook_p95_ms": round(cuts[18] * 1e3)}


def main() -> None:
    _, options = argparse.ArgumentParser(description=__doc__).parse_known_args()
    with serving(["--model", MODEL, "--webhook-allow", "127.0.0.1", *options]) as client:
        print(json.dumps(time_webhooks(client)))


if __name__ == "__main__":
    main()
