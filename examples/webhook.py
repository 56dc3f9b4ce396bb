"""Runs a batch and receives its webhook. Start the service with --webhook-allow 127.0.0.1."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from openai import OpenAI


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        # `unwrap` raises an error unless the signature is valid and recent.
        event = client.webhooks.unwrap(body, dict(self.headers), secret=endpoint.signing_secret)
        print(event.type, event.data.id)
        self.send_response(204)
        self.end_headers()


client = OpenAI()
server = HTTPServer(("127.0.0.1", 0), WebhookHandler)
endpoint = client.webhooks.create(
    name="example",
    url=f"http://127.0.0.1:{server.server_port}/",
    event_types=["batch.completed", "batch.failed"],
)
file = client.files.create(file=Path(__file__).with_name("rivers.jsonl"), purpose="batch")
client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
)
server.handle_request()
client.webhooks.delete(endpoint.id)
