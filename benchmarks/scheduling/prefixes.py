"""Measures how many prompt tokens are recomputed, with and without ordering jobs by prefix.

Two cases run a shuffled batch of 200 long prefixes with 10 jobs each, on one worker and on two.
A third sends jobs with 12 distinct prefixes to two workers, one job at a time. A worker's KV cache
holds about 10 prefixes.
"""

import contextlib
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path

import httpx
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.cluster import scratch_database
from benchmarks.scheduling.traced_service import ENDPOINT, TracedService, traced_service
from benchmarks.service import run_batch
from benchmarks.workload import MODEL, WORDS, Body
from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.bodies.chat import ChatBody

PREFIXES, JOBS_PER_PREFIX, ANSWER_TOKENS = 200, 10, 8
SEQUENTIAL_PREFIXES = 12  # This many prefixes overflow one worker's KV cache, but fit in two.
PREFIX_WORDS = 1000
CACHE_MB = 5  # A KV cache of this size holds 10,240 tokens of the tiny test model, in 16 bits.


def measure(server_url: str, broker_url: str) -> Body:
    as_batch = partial(run_batch, endpoint=ENDPOINT)
    cases: dict[str, tuple[Callable[[httpx.Client, list[Body]], object], int, list[Body]]] = {
        "batch_on_1": (as_batch, 1, _bodies(PREFIXES)),
        "batch_on_2": (as_batch, 2, _bodies(PREFIXES)),
        "one_at_a_time_on_2": (_run_sequentially, 2, _bodies(SEQUENTIAL_PREFIXES)),
    }
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        _save_tiny_model(Path(folder))
        for name, (run, workers, bodies) in cases.items():
            unique = _unique_tokens(Tokenizer(Path(folder), 2048), bodies)
            for order, without in (("prefix", ""), ("arrival", "1")):
                env = {"HEADRACE_BROKER_URL": broker_url, "WITHOUT_PREFIXES": without}
                with _service_with_workers(workers, folder, server_url, env) as service:
                    run(service.client, bodies)
                    tokens = sum(step.computed_tokens for step in service.steps())
                prompt_tokens = tokens - len(bodies) * (ANSWER_TOKENS - 1)
                figures[f"{name}_by_{order}"] = round(prompt_tokens / unique, 3)
    return figures


@contextlib.contextmanager
def _service_with_workers(
    workers: int, folder: str, server_url: str, env: dict[str, str]
) -> Iterator[TracedService]:
    """Start `headrace serve` and `workers` separate workers for the tiny model.

    The worker built into `serve` is given an unused model name, so that it takes no jobs. Otherwise
    it would hear of each job before the separate workers do.
    """
    env = env | {"HEADRACE_MODEL": f"unused={folder}", "OMP_NUM_THREADS": "1"}
    with (
        scratch_database(server_url) as url,
        traced_service("--kv-cache-mb", str(CACHE_MB), HEADRACE_DATABASE_URL=url, **env) as service,
    ):
        for _ in range(workers):
            service.start("worker", "--model", f"tiny={folder}")
        while len(service.client.get("/v1/workers").json()["data"]) <= workers:
            time.sleep(0.5)
        yield service


def _bodies(count: int) -> list[Body]:
    generator, words = random.Random(0), WORDS.split()

    def message(role: str, length: int) -> Body:
        return {"role": role, "content": " ".join(generator.choices(words, k=length))}

    options = {"model": "tiny", "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
    prefixes = [message("system", PREFIX_WORDS) for _ in range(count)]
    bodies = [
        {"messages": [p, message("user", 20)], **options}
        for p in prefixes
        for _ in range(JOBS_PER_PREFIX)
    ]
    generator.shuffle(bodies)
    return bodies


def _save_tiny_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": len(tokenizer)}
    config = LlamaConfig.from_dict(sizes | {"num_hidden_layers": 2, "num_attention_heads": 2})
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _unique_tokens(tokenizer: Tokenizer, bodies: list[Body]) -> int:
    texts = (tokenizer.template.render(ChatBody.read(body).conversation) for body in bodies)
    prompts = sorted(map(tokenizer.encode_chat, texts))
    shared = (takewhile(bool, map(int.__eq__, *pair)) for pair in pairwise(prompts))
    return sum(map(len, prompts)) - sum(map(sum, shared))


def _run_sequentially(client: httpx.Client, bodies: list[Body]) -> None:
    for body in bodies:
        job = client.post("/v1/jobs", json={"body": body}).raise_for_status().json()
        if client.get(f"/v1/jobs/{job['id']}?wait=60").json()["status"] != "completed":
            raise RuntimeError(f"Job {job['id']} did not complete")
