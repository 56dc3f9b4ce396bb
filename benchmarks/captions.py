"""Times captioning a backlog of photos with `headrace serve` and with transformers' `generate`.

The photos are crops of the samples that scikit-learn and matplotlib ship, and no two are the same.
Headrace is timed from the upload to the downloaded results, and transformers from opening the files
to decoding the text. Any other options are passed to `headrace serve`.
"""

import argparse
import base64
import io
import json
import random
import time
from importlib.resources import files
from typing import Any

import httpx
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.service import batch_results, serving

PROMPT, MAX_TOKENS = "Describe this image in one sentence.", 48
SAMPLES = (
    ("sklearn.datasets.images", "china.jpg"),
    ("sklearn.datasets.images", "flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
)


def sample_photos(count: int, seed: int) -> list[bytes]:
    generator, photos = random.Random(seed), []
    for number in range(count):
        package, name = SAMPLES[number % len(SAMPLES)]
        whole = Image.open(io.BytesIO((files(package) / name).read_bytes()))
        left, top = (generator.randrange(size) for size in (whole.width - 480, whole.height - 360))
        whole.crop((left, top, left + 480, top + 360)).save(photo := io.BytesIO(), "JPEG")
        photos.append(photo.getvalue())
    return photos


def caption(client: httpx.Client, photos: list[bytes]) -> list[str]:
    bodies = []
    for photo in photos:
        url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": PROMPT},
        ]
        messages = [{"role": "user", "content": content}]
        bodies.append({"messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0})
    results = batch_results(client, bodies, "/v1/chat/completions")
    return [result["choices"][0]["message"]["content"].strip() for result in results]


@torch.inference_mode()
def generate(model: Any, processor: Any, photos: list[bytes], batch_size: int) -> list[str]:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text, captions = processor.apply_chat_template(messages, add_generation_prompt=True), []
    for first in range(0, len(photos), batch_size):
        images = [[Image.open(io.BytesIO(photo))] for photo in photos[first : first + batch_size]]
        inputs = processor(
            text=[text] * len(images), images=images, padding=True, return_tensors="pt"
        )
        tokens = model.generate(
            **inputs.to(model.dtype), max_new_tokens=MAX_TOKENS, do_sample=False
        )
        answers = tokens[:, inputs["input_ids"].shape[1] :]
        captions += [
            each.strip() for each in processor.batch_decode(answers, skip_special_tokens=True)
        ]
    return captions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--photos", type=int, default=8)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-batch-size", type=int, default=8)
    parser.add_argument("--peer-dtype", default="float32", choices=["float32", "bfloat16"])
    arguments, options = parser.parse_known_args()
    processor = AutoProcessor.from_pretrained(arguments.model, padding_side="left")
    peer = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=arguments.peer_dtype)
    with serving(["--model", arguments.model, *options]) as client:
        caption(client, sample_photos(1, seed=-1))
        generate(peer, processor, sample_photos(1, seed=-1), 1)
        for run in range(arguments.runs):
            # Each run has new photos, since Headrace would remember the last run's.
            photos, start = sample_photos(arguments.photos, seed=run + 2), time.perf_counter()
            actual = caption(client, photos)
            middle = time.perf_counter()
            expected = generate(peer, processor, photos, arguments.peer_batch_size)
            seconds = {"ours": middle - start, "generate": time.perf_counter() - middle}
            same = {"same_captions": sum(map(str.__eq__, actual, expected))}
            print(json.dumps({k: round(v, 1) for k, v in seconds.items()} | same), flush=True)


if __name__ == "__main__":
    main()
