"""Helpers that build batch files, and that run batches through the openai client."""

import json

from tests.support.api_client import chat
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


def line(custom_id, content=None, **body):
    body = chat(f"Say {custom_id}" if content is None else content, **body)
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def numbered(count, **body):
    return [line(f"request-{number}", **body) for number in range(1, count + 1)]


def jsonl(lines):
    return "".join(json.dumps(item) + "\n" for item in lines).encode()


def ids_of(lines):
    return [item["custom_id"] for item in lines]


def limited_answer(body):
    """Answer like a model that needs ten tokens, in the format of the body's endpoint."""
    limits = [body.get(f"max_{name}tokens") for name in ("output_", "completion_", "")]
    limit = next((limit for limit in limits if limit is not None), 5)
    if "input" in body:
        return {"status": "incomplete" if limit < 10 else "completed", "limit": limit}
    reasons = ["stop"] * (body.get("n", 1) - 1) + ["length" if limit < 10 else "stop"]
    return {"choices": [{"finish_reason": reason} for reason in reasons], "limit": limit}


class Batches:
    def __init__(self, openai_client):
        self.openai_client = openai_client

    def create(self, content, completion_window="24h", endpoint=CHAT, **extra):
        content = content if isinstance(content, bytes) else jsonl(content)
        file = self.openai_client.files.create(file=("in.jsonl", content), purpose="batch")
        return self.openai_client.batches.create(
            input_file_id=file.id,
            endpoint=endpoint,
            completion_window=completion_window,
            extra_body=extra,
        )

    def now(self, batch):
        return self.openai_client.batches.retrieve(batch.id)

    def wait_until(self, batch, condition):
        return eventually(lambda: condition(now := self.now(batch)) and now)

    def ended(self, batch):
        return self.wait_until(
            batch, lambda b: b.status in ("completed", "failed", "cancelled", "expired")
        )

    def files(self, batch):
        """Return the lines of the batch's output and error files, and check its request counts."""
        batch, found = self.now(batch), []
        for file_id in (batch.output_file_id, batch.error_file_id):
            lines = self.openai_client.files.content(file_id).iter_lines() if file_id else []
            found.append([json.loads(text) for text in lines])
        counts = batch.request_counts
        assert [len(lines) for lines in found] == [counts.completed, counts.failed]
        assert len({json.dumps(i) for lines in found for i in ids_of(lines)}) == counts.total
        return found
