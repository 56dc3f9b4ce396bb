"""Times reranking 5,000 pairs with `headrace serve` and with `CrossEncoder.predict`.

Each query and its 50 documents are one line of a batch, and Headrace is timed from the upload to
the downloaded results. Any other options are passed to `headrace serve`.
"""

import argparse
import json
import time

import httpx
import numpy as np
import torch
from sentence_transformers import CrossEncoder

from benchmarks.embeddings import sample_texts
from benchmarks.service import batch_results, serving

DOCUMENTS, QUERY_WORDS = 50, 8


def rerank(client: httpx.Client, searches: list[tuple[str, list[str]]]) -> list[float]:
    bodies = [{"query": q, "documents": documents, "truncate": True} for q, documents in searches]
    rankings = (body["results"] for body in batch_results(client, bodies, "/v1/rerank"))
    in_order = (sorted(ranking, key=lambda result: result["index"]) for ranking in rankings)
    return [result["relevance_score"] for ranking in in_order for result in ranking]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-dtype", default="float32", choices=["float32", "bfloat16"])
    arguments, options = parser.parse_known_args()
    texts, loading = sample_texts(), {"dtype": arguments.peer_dtype}
    peer = CrossEncoder(arguments.model, activation_fn=torch.nn.Sigmoid(), model_kwargs=loading)
    searches = [
        (" ".join(texts[first].split()[:QUERY_WORDS]), texts[first : first + DOCUMENTS])
        for first in range(0, len(texts), DOCUMENTS)
    ]
    pairs = [(query, document) for query, documents in searches for document in documents]
    with serving(["--model", arguments.model, *options]) as client:
        rerank(client, searches[:1])
        peer.predict(pairs[:DOCUMENTS])
        for _ in range(arguments.runs):
            start = time.perf_counter()
            actual = np.array(rerank(client, searches))
            middle = time.perf_counter()
            expected = np.asarray(peer.predict(pairs))
            seconds = {"ours": middle - start, "predict": time.perf_counter() - middle}
            error = {"largest_error": round(float(np.abs(actual - expected).max()), 5)}
            print(json.dumps({k: round(v, 1) for k, v in seconds.items()} | error), flush=True)


if __name__ == "__main__":
    main()
