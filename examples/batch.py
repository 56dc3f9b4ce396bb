"""Runs a batch with OpenAI's client. Set OPENAI_BASE_URL to point the client at Headrace."""

import json
import time
from pathlib import Path

from openai import OpenAI

client = OpenAI()
file = client.files.create(file=Path(__file__).with_name("rivers.jsonl"), purpose="batch")
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
)
while batch.status not in ("completed", "failed", "cancelled", "expired"):
    time.sleep(1)
    batch = client.batches.retrieve(batch.id)

if batch.output_file_id:
    for line in map(json.loads, client.files.content(batch.output_file_id).iter_lines()):
        print(
            f"{line['custom_id']}: {line['response']['body']['choices'][0]['message']['content']}"
        )
if batch.error_file_id:
    print(client.files.content(batch.error_file_id).text)
print(f"{batch.status}: {batch.request_counts.completed} succeeded")
