"""Prints a batch's answers while it runs, and then retries the lines that failed."""

import time
from pathlib import Path

from openai import OpenAI
from openai.types import Batch

client = OpenAI()
file = client.files.create(file=Path(__file__).with_name("rivers.jsonl"), purpose="batch")
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="7d"
)

page = {"next_cursor": "", "done": False}
while not page["done"]:
    page = client.get(f"/batches/{batch.id}/results?after={page['next_cursor']}", cast_to=object)
    for line in page["data"]:
        answer = line["error"] or line["response"]["body"]["choices"][0]["message"]["content"]
        print(f"{line['custom_id']}: {answer}")
    if not page["has_more"]:
        time.sleep(1)

if client.batches.retrieve(batch.id).error_file_id:
    print("Retrying as", client.post(f"/batches/{batch.id}/retry", cast_to=Batch).id)
