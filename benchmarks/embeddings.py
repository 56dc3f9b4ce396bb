"""Times embedding 5,000 texts with `headrace serve` and with sentence-transformers' `encode`.

Each text is one line of a batch, and Headrace is timed from the upload to the downloaded results.
Any other options are passed to `headrace serve`.
"""

import argparse
import json
import random
import time
from pydoc_data.topics import topics

import httpx
import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks.service import batch_results, serving

TEXTS = 5000


def sample_texts() -> list[str]:
    """Return random excerpts of Python's built-in manual, each up to 300 words long."""
    generator, words = random.Random(0), " ".join(topics.values()).split()
    lengths = (min(300, round(generator.lognormvariate(3.3, 0.9)) + 1) for _ in range(TEXTS))
    spans = ((generator.randrange(len(words) - length), length) for length in lengths)
    return [" ".join(words[start : start + length]) for start, length in spans]


def embed(client: httpx.Client, texts: list[str]) -> list[list[float]]:
    bodies = [{"input": text, "truncate": True} for text in texts]
    return [
        body["data"][0]["embedding"] for body in batch_results(client, bodies, "/v1/embeddings")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--runs", type=int, default=3)
    arguments, options = parser.parse_known_args()
    texts, peer = sample_texts(), SentenceTransformer(arguments.model)
    with serving(["--model", arguments.model, *options]) as client:
        embed(client, texts[:32])
        peer.encode(texts[:32])
        for _ in range(arguments.runs):
            start = time.perf_counter()
            actual = np.array(embed(client, texts))
            middle = time.perf_counter()
            expected = np.asarray(peer.encode(texts))
            seconds = {"ours": middle - start, "encode": time.perf_counter() - middle}
            lengths = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
            cosine = {"least_cosine": round(((actual * expected).sum(1) / lengths).min(), 7)}
            print(json.dumps({k: round(v, 1) for k, v in seconds.items()} | cosine), flush=True)


if __name__ == "__main__":
    main()
