"""Compares Headrace's and torch's matmul rates on a layer's weight shapes, for 1 to 512 tokens."""

import argparse
import json
from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.backlog.rates import best_rate
from benchmarks.engine import ENGINE_OPTIONS, BareEngine, parse_engine_options
from benchmarks.workload import MODEL
from gpu_worker.engine.backends.base import Projection
from gpu_worker.engine.backends.quantization import quantize
from gpu_worker.engine.backends.reference import DenseMatrix
from gpu_worker.engine.models.decoder import Decoder

ROWS = (1, 8, 32, 128, 512)
# Each shape gets enough matrices to hold at least this many weights in total, so that the weights
# are read from memory and not from a CPU cache.
WEIGHTS_PER_SHAPE = 50_000_000


def multiply_all(matrices: Sequence[Projection], x: torch.Tensor) -> float:
    return sum(2 * matrix(x).numel() * x.shape[1] for matrix in matrices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[ENGINE_OPTIONS])
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    model = BareEngine(arguments.model, parse_engine_options(arguments)).engine.model
    assert isinstance(model, Decoder)
    hidden, inner = model.spec.hidden_size, model.spec.intermediate_size
    queries = model.spec.num_heads * model.spec.head_dim
    qkv = queries + 2 * model.spec.num_kv_heads * model.spec.head_dim
    for columns, depth in ((qkv, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)):
        weights = torch.randn(-(-WEIGHTS_PER_SHAPE // (columns * depth)), columns, depth)
        ours = [model.backend.matrix(quantize(each, model.quantize)) for each in weights]
        contenders: dict[str, tuple[Sequence[Projection], torch.dtype]] = {
            "ours": (ours, torch.float32),
            "torch_float32": (list(map(DenseMatrix, weights)), torch.float32),
            "torch_bfloat16": (list(map(DenseMatrix, weights.bfloat16())), torch.bfloat16),
        }
        for name, (matrices, dtype) in contenders.items():
            work = (
                partial(multiply_all, matrices, torch.ones(n, depth, dtype=dtype)) for n in ROWS
            )
            rates = {n: round(best_rate(w, tries=2) / 1e9) for n, w in zip(ROWS, work, strict=True)}
            print(json.dumps({"shape": [columns, depth], "by": name, "gflops_by_rows": rates}))


if __name__ == "__main__":
    main()
