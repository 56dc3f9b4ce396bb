"""A shuffled batch of 200 long prefixes with 10 jobs each, on a cache that holds 10 of them."""

import json
import random
import tempfile
import time
from itertools import pairwise, takewhile
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.cluster import scratch_database
from benchmarks.scheduling.stage import ENDPOINT, Stage, staged
from benchmarks.workload import MODEL, WORDS, Body
from gpu_worker.tokenizer import Tokenizer
from jobs.bodies import ChatBody

PREFIXES, EACH, ANSWER = 200, 10, 8
PREFIX_WORDS = 1000
CACHE_MB = 5  # 10,240 tokens of the model below


def measure(server_url: str, broker_url: str) -> Body:
    bodies, figures = _bodies(), {}
    with tempfile.TemporaryDirectory() as folder:
        _save_tiny_model(Path(folder))
        unique = _unique_tokens(Tokenizer(Path(folder), 2048), bodies)
        options = "--model", f"tiny={folder}", "--kv-cache-mb", str(CACHE_MB)
        for workers, without in ((1, ""), (2, ""), (1, "1"), (2, "1")):
            env = {"HEADRACE_BROKER_URL": broker_url, "OMP_NUM_THREADS": "1"}
            with (
                scratch_database(server_url) as url,
                staged(
                    *options, HEADRACE_DATABASE_URL=url, WITHOUT_PREFIXES=without, **env
                ) as stage,
            ):
                computed = _prompt_tokens_computed(stage, bodies, workers)
            order = "arrival" if without else "prefix"
            figures[f"{order}_order_on_{workers}"] = round(computed / unique, 3)
    return {"unique_prompt_tokens": unique, **figures}


def _bodies() -> list[Body]:
    generator, words = random.Random(0), WORDS.split()

    def turn(role: str, length: int) -> Body:
        return {"role": role, "content": " ".join(generator.choices(words, k=length))}

    options = {"max_tokens": ANSWER, "temperature": 0, "ignore_eos": True}
    prefixes = [turn("system", PREFIX_WORDS) for _ in range(PREFIXES)]
    bodies = [{"messages": [p, turn("user", 20)], **options} for p in prefixes for _ in range(EACH)]
    generator.shuffle(bodies)
    return bodies


def _save_tiny_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": len(tokenizer)}
    config = LlamaConfig.from_dict(sizes | {"num_hidden_layers": 2, "num_attention_heads": 2})
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _unique_tokens(tokenizer: Tokenizer, bodies: list[Body]) -> int:
    prompts = sorted(tokenizer.encode_chat(ChatBody.read(body).messages) for body in bodies)
    shared = (takewhile(bool, map(int.__eq__, *pair)) for pair in pairwise(prompts))
    return sum(map(len, prompts)) - sum(map(sum, shared))


def _prompt_tokens_computed(stage: Stage, bodies: list[Body], workers: int) -> int:
    client = stage.client
    for _ in range(workers - 1):
        stage.start("worker")
    while len(client.get("/v1/workers").json()["data"]) < workers:
        time.sleep(0.5)
    file = "".join(f"{json.dumps({'custom_id': n, 'body': b})}\n" for n, b in enumerate(bodies))
    upload = client.post("/v1/files", data={"purpose": "batch"}, files={"file": file.encode()})
    request = {"input_file_id": upload.raise_for_status().json()["id"], "endpoint": ENDPOINT}
    batch = client.post("/v1/batches", json=request).raise_for_status().json()
    while batch["status"] in ("validating", "in_progress"):
        batch = client.get(f"/v1/batches/{batch['id']}?wait=60").raise_for_status().json()
    if batch["request_counts"]["completed"] != len(bodies):
        raise RuntimeError(f"The batch went wrong: {batch}")
    return sum(step.tokens for step in stage.steps()) - len(bodies) * (ANSWER - 1)
