"""The chaos trial's client, which submits work, retries in outages and records each result."""

import bisect
import json
import threading
import time
import uuid
from collections import Counter

import httpx

from tests.chaos.deployment import KEY
from tests.support.api_client import Client, chat
from tests.support.batches import CHAT, jsonl
from tests.support.waiting import eventually

# Most answers are short and of a few lengths, so that they end together and share a transaction.
# The long ones last through checkpoints.
LENGTHS = (*(1, 8, 8, 8, 8, 8, 24, 24) * 8, 100, 300)
BODIES = [
    chat(f"Story {seed}", max_tokens=length, ignore_eos=True, seed=seed, temperature=seed % 2)
    for seed, length in enumerate(LENGTHS + LENGTHS[::-1])
]
# One in this many requests is a single job. The others are lines of a batch.
SINGLE_EVERY = 8
# No fault holds up a request for nearly this long.
ANSWER_SECONDS = 30


class User:
    def __init__(self, deployment, webhook_url):
        self._deployment, self._webhook_url = deployment, webhook_url
        self._clients = {}
        self.jobs = {}  # Each job's id maps to the index of its body in BODIES.
        self.batches = {}  # Each batch's id maps to the indexes of its lines' bodies in BODIES.
        self.cancelled = set()
        self.pending = set()  # These jobs and batches have not been seen to end.
        self.kept = set()  # The user has decided never to cancel these jobs and batches.
        # This maps the id of each ended job, ended batch and result line to the first version of it
        # that the API returned.
        self.first_seen = {}
        self.unanswered = []  # These requests got no answer, and no fault explains why.
        self.retries = Counter()
        self._cursors, self._sorted_job_ids = {}, []

    def call(self, method, path, **options):
        """Send a request. Retry a broken connection or a 503, with the same Idempotency-Key."""
        headers = {"Idempotency-Key": uuid.uuid4().hex}

        def attempt():
            sent_at = time.monotonic()
            try:
                response = self._client().request(
                    method, path, headers=headers, timeout=ANSWER_SECONDS, **options
                )
            except httpx.TransportError as error:
                # A fault may break a connection, but none may leave one hanging.
                has_hung = isinstance(error, httpx.TimeoutException)
                if has_hung or self._deployment.has_been_reachable_since(sent_at):
                    self.unanswered.append(f"{time.strftime('%X')} {method} {path}: {error!r}")
                self.retries["disconnected"] += 1
                return None
            if response.status_code == 503:
                self.retries[response.json()["error"]["code"]] += 1
                return None
            return response.raise_for_status()

        return eventually(attempt, seconds=180, pause=0.1)

    def get(self, path, **params):
        return self.call("GET", path, params=params).json()

    def each(self, path, **params):
        while True:
            page = self.get(path, limit=100, **params)
            yield from page["data"]
            if not page["has_more"]:
                return
            params["after"] = page["last_id"]

    def lines_of(self, file_id):
        content = self.call("GET", f"/v1/files/{file_id}/content").text if file_id else ""
        return [json.loads(line) for line in content.splitlines()]

    def submit(self, count, random):
        """Submit `count` requests, as one batch and as single jobs, and cancel a few."""
        numbers = random.choices(range(len(BODIES)), k=count)
        singles, lines = numbers[: count // SINGLE_EVERY], numbers[count // SINGLE_EVERY :]
        # The batch takes a random turn, so that faults meet its upload and its validation too.
        turn = random.randint(0, len(singles))
        self._submit_jobs(singles[:turn], random)
        content = jsonl({"custom_id": i, "body": BODIES[n]} for i, n in enumerate(lines))
        file = self.call("POST", "/v1/files", data={"purpose": "batch"}, files={"file": content})
        batch_id = self._create("batches", input_file_id=file.json()["id"], endpoint=CHAT)
        self.batches[batch_id] = lines
        self.pending.add(batch_id)
        self._submit_jobs(singles[turn:], random)
        self._keep_or_cancel("batches", batch_id, is_kept=random.random() > 0.1)

    def poll(self):
        """Record new results. The cost depends on what is pending, not on what has ended."""
        pending = sorted(self.pending)
        self._poll_jobs([item_id for item_id in pending if item_id in self.jobs])
        for batch_id in (item_id for item_id in pending if item_id in self.batches):
            path = f"/v1/batches/{batch_id}"
            page = self.get(f"{path}/results", limit=1000, after=self._cursors.get(batch_id, ""))
            self._cursors[batch_id] = page["next_cursor"]
            for line in page["data"]:
                assert line["id"] not in self.first_seen, f"The cursor gave {line['id']} twice"
                self.first_seen[line["id"]] = line
            if page["done"]:
                self._note_ended(self.get(path))

    def close(self):
        for client in self._clients.values():
            client.close()

    def _client(self):
        # Threads do not share a client, so that an unanswered request is never its pool's doing.
        if (thread := threading.get_ident()) not in self._clients:
            self._clients[thread] = Client(self._deployment.port, KEY)
        return self._clients[thread]

    def _poll_jobs(self, job_ids):
        """Read only those stretches of the list of jobs that hold the sorted `job_ids`."""
        known = self._sorted_job_ids.copy()
        while job_ids:
            end = bisect.bisect(known, job_ids[-1])
            stretch = [job_id for job_id in job_ids if job_id >= known[max(0, end - 100)]]
            # The list is newest first. The margin is for jobs that have been accepted meanwhile.
            page = {"limit": min(100, end - bisect.bisect_left(known, stretch[0]) + 5)}
            page |= {"after": known[end]} if end < len(known) else {}
            for job in self.get("/v1/jobs", **page)["data"]:
                if job["finished_at"] and job["id"] in self.pending:
                    self._note_ended(job)
            del job_ids[-len(stretch) :]

    def _note_ended(self, item):
        self.first_seen[item["id"]] = item
        self.pending.remove(item["id"])

    def _submit_jobs(self, numbers, random):
        for number in numbers:
            priority = random.choice(["high", "normal", "low"])
            job_id = self._create("jobs", body=BODIES[number], priority=priority)
            self.jobs[job_id] = number
            bisect.insort(self._sorted_job_ids, job_id)
            self.pending.add(job_id)
            self._keep_or_cancel("jobs", job_id, is_kept=random.random() > 0.02)

    def _create(self, kind, **fields):
        request = fields | {"webhook_url": self._webhook_url}
        return self.call("POST", f"/v1/{kind}", json=request).json()["id"]

    def _keep_or_cancel(self, kind, item_id, is_kept):
        (self.kept if is_kept else self.cancelled).add(item_id)
        if not is_kept:
            self.call("POST", f"/v1/{kind}/{item_id}/cancel")
