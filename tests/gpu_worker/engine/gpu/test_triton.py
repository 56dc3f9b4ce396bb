"""Our Triton kernels against the reference backend."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.check import check
from benchmarks.gpu.plan import FULL, LLAMA_06B
from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.self_check import require_agreement
from gpu_worker.engine.loading import load_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request
from tests.support.engines import generate, load_model, new_engine, spec_with_heads

# Prompts that end before, on and after a page's end; decodes beside a chunk that follows two
# cached pages; then decodes alone, one of which starts a page.
RAGGED = ((1, 63, 64, 130), (1, 1, 1, 70), (1, 1, 1, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (8, 1)])
def test_every_kernel(device, heads, kv_heads, head_dim, dtype):
    spec = spec_with_heads(heads, kv_heads, head_dim)
    require_agreement(TritonBackend(device, dtype), spec, RAGGED)


def test_a_head_whose_size_is_no_power_of_two(device):
    require_agreement(TritonBackend(device, torch.float32), spec_with_heads(7, 1, 80))


@pytest.mark.parametrize("multiprocessors", [2, 3, 132])
def test_decode_split_among_programs(device, multiprocessors):
    """Into fewer splits than the long sequence has pages, and into more."""
    backend = TritonBackend(device, torch.float32)
    backend.multiprocessors = multiprocessors
    require_agreement(backend, spec_with_heads(6, 2, 64), ((1, 255), (1, 1), (1, 1)))


def test_the_whole_engine_gives_the_references_tokens(device, tiny_model):
    choices = random.Random(0).choices
    stem = choices(range(259), k=70)
    prompts = [stem + choices(range(259), k=5), stem[:62], [7], stem + choices(range(259), k=55)]
    requests = [Request(str(i), prompt, 5 + i) for i, prompt in enumerate(prompts)]
    options = EngineOptions(
        backend="triton", dtype="float32", max_batch_size=4, max_batch_tokens=100, max_context=256
    )
    engine = load_engine(tiny_model, options)
    reference = new_engine(load_model(tiny_model, ReferenceBackend(device, torch.float32)))

    tokens, cached = generate(engine, requests)
    assert tokens == generate(reference, requests)[0]
    assert cached == [0, 0, 0, 64]
    assert "backend triton" in engine.describe()
    assert "CUDA graphs" in engine.describe()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [0, 1, 17, 70])
def test_int8_product(device, dtype, rows):
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(n, 300, generator=generator) / 4 for n in (259, rows))
    ours = TritonBackend(device, dtype, torch.int8).matrix(weight)(x.to(device, dtype))
    expected = ReferenceBackend(device, torch.float32, torch.int8).matrix(weight)(x.to(device))
    tolerance = 1e-4 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(ours.float(), expected, atol=tolerance, rtol=tolerance)


def test_int8_and_guesses_through_the_whole_engine(device, tiny_model):
    requests = [Request("a", [1, 2, 3] * 21 + [1], 8), Request("b", [7], 6)]
    options = EngineOptions(
        backend="triton", dtype="float32", quantize="int8", prompt_lookup=True, max_context=256
    )
    engine = load_engine(tiny_model, replace(options, max_batch_size=2, max_batch_tokens=100))
    reference = load_model(tiny_model, ReferenceBackend(device, torch.float32, torch.int8))
    assert generate(engine, requests) == generate(new_engine(reference), requests)
    assert "weights int8" in engine.describe()
    assert "guesses by prompt lookup" in engine.describe()


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("backend", ["triton", "flash"])
def test_bfloat16_through_the_whole_engine(backend, cuda_graphs, quantize):
    """Which the interpreter cannot run."""
    if backend == "flash":
        pytest.importorskip("flash_attn")
    options = EngineOptions(
        backend=backend, cuda_graphs=cuda_graphs, quantize=quantize, gpu_memory_fraction=0.5
    )
    assert "the reference's choice" in check(FULL, LLAMA_06B, options)
