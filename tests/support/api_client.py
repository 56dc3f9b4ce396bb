"""An HTTP client of the jobs API for tests, and helpers that build request bodies."""

import json

import httpx
import openai

from tests.support.waiting import eventually


def chat(content="Hello", **body):
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, **body}


def endless(**body):
    """Return a chat body whose job runs long enough for a test to cancel or interrupt it."""
    return chat(ignore_eos=True, max_tokens=32_000, **body)


def text_of(job):
    assert job["status"] == "completed", job
    (choice,) = job["result"]["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


class Client(httpx.Client):
    def __init__(self, port, key=None):
        # The tests speak plain HTTP, so `verify=False` only skips the slow loading of certificates.
        url = f"http://127.0.0.1:{port}"
        super().__init__(base_url=url, timeout=90, trust_env=False, verify=False)
        if key:
            self.headers["Authorization"] = f"Bearer {key}"
        self.key = key

    def post_job(self, body, headers=None, **fields):
        # json.dumps escapes non-ASCII text, so a test can send half of a surrogate pair.
        return self.post("/v1/jobs", content=json.dumps({"body": body, **fields}), headers=headers)

    def submit(self, body, **fields):
        response = self.post_job(body, **fields)
        assert response.status_code == 202, response.text
        return response.json()

    def job(self, job, wait=0):
        return self.get(f"/v1/jobs/{job['id']}", params={"wait": wait}).raise_for_status().json()

    def ended(self, job):
        return eventually(lambda: (now := self.job(job, wait=30))["finished_at"] and now)

    def started(self, job):
        return eventually(lambda: (now := self.job(job))["started_at"] and now)

    def run(self, body, **fields):
        return self.ended(self.submit(body, **fields))

    def cancel(self, job):
        return self.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status().json()

    def openai(self):
        """Return the official openai client, set to validate each response against its types."""
        return openai.OpenAI(
            base_url=str(self.base_url.join("/v1")),
            api_key=self.key or "unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=False),
            _strict_response_validation=True,
        )

    def is_ready(self):
        try:
            return self.get("/readyz").is_success
        except httpx.TransportError:
            return False
