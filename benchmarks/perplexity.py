"""Measures a model's perplexity on a text file at each precision, in windows of 512 tokens."""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.engine import BareEngine
from benchmarks.workload import MODEL
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.options import EngineOptions

WINDOW = 512
PRECISIONS = {
    "float32": EngineOptions(dtype="float32"),
    "bfloat16": EngineOptions(dtype="bfloat16"),
    "auto": EngineOptions(),
    "int8": EngineOptions(quantize="int8"),
    "w8a8": EngineOptions(quantize="w8a8"),
    "fp8": EngineOptions(quantize="fp8"),
    "int4": EngineOptions(quantize="int4"),
    "int8 KV cache": EngineOptions(kv_dtype="int8"),
}


@torch.inference_mode()
def token_losses(runner: ModelRunner, tokens: list[int]) -> torch.Tensor:
    """Return the negative log probability of each token except the first."""
    logits = runner.prefill_alone(tokens[:-1], range(len(tokens) - 1))
    return F.cross_entropy(logits.cpu(), torch.tensor(tokens[1:]), reduction="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="In UTF-8, and no longer than the model's context")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=PRECISIONS,
        default=PRECISIONS,
        help="Errors are measured against the first",
    )
    arguments, exact = parser.parse_args(), None
    for name in arguments.precisions:
        bench = BareEngine(arguments.model, PRECISIONS[name])
        tokens = bench.tokenizer.encode_text(arguments.text.read_text("utf-8-sig"))
        windows = (tokens[i : i + WINDOW + 1] for i in range(0, len(tokens) - 1, WINDOW))
        losses = torch.cat([token_losses(bench.engine.runner, window) for window in windows])
        exact = losses if exact is None else exact
        result = {
            "precision": name,
            "tokens": len(losses),
            "perplexity": round(losses.mean().exp().item(), 4),
            "mean_logprob_error": round((losses - exact).abs().mean().item(), 5),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
