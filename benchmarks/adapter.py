"""Measures how much of a step the adapter spends outside Headrace's kernels, on a CPU.

That share is the most that a hand-written family could save. Each model has its real layer sizes
and random weights. It has only a few layers, and a vocabulary that is cut by the same factor.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from gpu_worker.engine.adapter.architecture import CAUSAL_CLASSES, build_skeleton, read_adapted_spec
from gpu_worker.engine.adapter.hollow import HollowBackend, HollowWeights
from gpu_worker.engine.adapter.layers import WeightLoader
from gpu_worker.engine.adapter.model import AdaptedModel
from gpu_worker.engine.adapter.probe import find_plan
from gpu_worker.engine.backends.cpu.backend import CpuBackend, fastest_16_bit_dtype
from gpu_worker.engine.backends.step_input import StepInput

CONTEXT = 512
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
# Each model has a type, its real number of layers, the number that is run, and other settings.
# Qwen3-Next has a quarter of its experts, so that it fits in memory.
MODELS: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "Qwen3.5-9B": ("qwen3_5_text", 32, 4, {}),
    "Qwen3-Next-80B-A3B": ("qwen3_next", 48, 4, {"num_experts": 128}),
    "gpt-oss-20b": ("gpt_oss", 24, 2, {"num_local_experts": 32, **MXFP4}),
    "Gemma 4 E2B": ("gemma4_text", 30, 6, {}),
}
# Each step has a number of sequences, and this many new tokens in each.
STEPS = {"prefill": (1, CONTEXT), "32 decodes": (32, 1), "1 decode": (1, 1)}


class RandomModuleWeights(HollowWeights):
    def __init__(self, model: Any, *, is_mxfp4: bool) -> None:
        super().__init__(model, HollowBackend().noise)
        self._is_mxfp4 = is_mxfp4

    def __contains__(self, name: str) -> bool:
        return self._is_mxfp4 if name.endswith("_blocks") else super().__contains__(name)

    def take(self, name: str, *shape: int) -> Tensor:
        if name.endswith(("_blocks", "_scales")):
            low, high = (0, 256) if name.endswith("_blocks") else (119, 121)
            return torch.randint(low, high, shape, dtype=torch.uint8)
        # Routers need independent rows, or they would choose the same few experts for all tokens.
        is_router = name.endswith((".gate.weight", ".router.weight"))
        return torch.randn(shape) / 50 if is_router else super().take(name, *shape)


def build(model_type: str, real_layers: int, layers: int, settings: dict[str, Any]) -> AdaptedModel:
    vocab_size = AutoConfig.for_model(model_type).vocab_size * layers // real_layers
    sizes = {"num_hidden_layers": layers, "vocab_size": vocab_size}
    config = AutoConfig.for_model(
        model_type, architectures=[CAUSAL_CLASSES[model_type]], **sizes | settings
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        spec = read_adapted_spec(Path(folder), "generate")
    backend = CpuBackend(torch.bfloat16, weight_dtype=fastest_16_bit_dtype())
    plan, model = find_plan(spec, CONTEXT), build_skeleton(spec)
    weights = RandomModuleWeights(model, is_mxfp4=spec.quantization is not None)
    WeightLoader(spec, weights, backend).load(model, plan.mlps)
    return AdaptedModel(spec, plan, model, backend, CONTEXT)


def time_steps(model: AdaptedModel, runs: int) -> Iterator[dict[str, Any]]:
    launcher, in_kernels = model.backend._launcher, list[float]()  # type: ignore[attr-defined]
    launch = launcher.launch

    @contextmanager
    def timed_launch(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with launch(*args, **kwargs) as launched:
            yield launched
            start = time.perf_counter()  # The kernel runs when the block exits.
        in_kernels.append(time.perf_counter() - start)

    launcher.launch = timed_launch
    for name, (count, length) in STEPS.items():
        shape = count, len(model.layout.windows), CONTEXT // model.backend.page_size
        tables = np.arange(np.prod(shape)).reshape(shape)
        forward, totals, shares = model.allocate_cache(tables.size, count), [], []
        for _ in range(runs + 1):
            ids = torch.randint(model.spec.vocab_size, (count * length,), dtype=torch.int32)
            last_rows = np.arange(1, count + 1) * length - 1
            step = StepInput.of(ids, [length] * count, [CONTEXT] * count, tables, last_rows)
            in_kernels.clear()
            start = time.perf_counter()
            model.compute(ids, step, forward)
            totals.append(time.perf_counter() - start)
            shares.append(1 - sum(in_kernels) / totals[-1])
        milliseconds, share = 1000 * statistics.median(totals[1:]), statistics.median(shares[1:])
        yield {"step": name, "ms": round(milliseconds, 1), "outside_kernels": round(share, 3)}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    for name, description in MODELS.items():
        for figures in time_steps(build(*description), arguments.runs):
            print(json.dumps({"model": name} | figures), flush=True)


if __name__ == "__main__":
    main()
