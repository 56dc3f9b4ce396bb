"""The Triton kernels give the same results as the reference backend."""

import math
import random
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.check import check
from benchmarks.gpu.plan import FULL, QWEN3_06B, QWEN3_30B_A3B
from gpu_worker.engine.backends import self_check
from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.self_check import require_agreement
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import QuantizationSpec
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.hardware.devices import Card
from gpu_worker.engine.loading import load_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request
from tests.support.engines import (
    check_the_adapters_kernels,
    generate,
    load_model,
    long_except,
    new_engine,
    spec_with_heads,
)

# Each tuple is a step, and counts the new tokens of four sequences. The kernel loads 64 keys at a
# time. In step 1, prompts end before, at and after the end of such a block. In step 2, decodes run
# beside a prefill chunk that follows two cached blocks. Step 3 has only decodes, and one starts a
# new page.
RAGGED = ((1, 63, 64, 130), (1, 1, 1, 70), (1, 1, 1, 1))


@pytest.mark.parametrize(
    ("head_counts", "head_dim", "dtype"),
    long_except(
        [((6, 2), 64, torch.float16)],
        [(2, 2), (6, 2), (8, 1)],
        [64, 128],
        [torch.float32, torch.float16],
    ),
    ids=str,
)
def test_every_kernel_matches_the_reference(device, head_counts, head_dim, dtype):
    spec = spec_with_heads(*head_counts, head_dim)
    require_agreement(TritonBackend(device, dtype), spec, steps=RAGGED)


@pytest.mark.long
def test_the_adapters_kernels_match_the_reference(device):
    check_the_adapters_kernels(TritonBackend(device, torch.float16), steps=((1, 110), (1, 1)))


@pytest.mark.long
def test_a_head_size_that_is_not_a_power_of_two_matches_the_reference(device):
    require_agreement(TritonBackend(device, torch.float32), spec_with_heads(7, 1, 80))


@pytest.mark.parametrize("multiprocessors", long_except([(3,)], [2, 3, 132]))
def test_a_decode_split_among_programs_matches_the_reference(device, multiprocessors):
    """The number of multiprocessors decides how many programs share one decode's attention."""
    backend = TritonBackend(device, torch.float32)
    backend.card = Card(multiprocessors=multiprocessors)
    require_agreement(backend, spec_with_heads(6, 2, 64), steps=((1, 256), (1, 1), (1, 1)))


@pytest.mark.long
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
    assert cached == [0, 48, 0, 64]
    assert "backend triton" in engine.describe()
    assert "CUDA graphs" in engine.describe()


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.long)], ids=str
)
def test_an_int8_cache_matches_the_references(device, dtype):
    backend = TritonBackend(device, dtype, torch.int8)
    require_agreement(backend, spec_with_heads(4, 2, 48), steps=((1, 70), (1, 5), (1, 1)))


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["none", "int4", "int8", "w8a8", "fp8"])
def test_the_start_up_check_passes_for_each_scheme_with_experts(device, exact_fp8, scheme):
    backend = TritonBackend(device, torch.float16)
    if device.type == "cpu":
        backend.card = Card((9, 0))
    spec = replace(spec_with_heads(2, 1, 16), experts=QWEN3_30B_A3B.experts)
    require_agreement(backend, spec, scheme, steps=((2, 3),))


@pytest.mark.long
@pytest.mark.parametrize("rounds_activations", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
def test_the_start_up_check_passes_for_checkpoints(device, exact_fp8, rounds_activations, dtype):
    backend = TritonBackend(device, dtype)
    if device.type == "cpu":
        backend.card = Card((9, 0))
    stored = QuantizationSpec(
        packing="gptq",
        bits=8 if rounds_activations else 4,
        blocks={(128, 128)},
        rounds_activations=rounds_activations,
    )
    spec = replace(spec_with_heads(2, 1, 16), experts=QWEN3_30B_A3B.experts, quantization=stored)
    require_agreement(backend, spec, steps=((2, 3),))


def test_the_start_up_check_gives_both_backends_the_same_weights_in_a_gpus_shape(monkeypatch):
    monkeypatch.setitem(self_check.MATRIX_SHAPES, "cpu", self_check.MATRIX_SHAPES["cuda"])
    monkeypatch.setattr(self_check, "MATMUL_ROWS", (3,))
    backend = ReferenceBackend(torch.device("cpu"), torch.float16)
    require_agreement(backend, spec_with_heads(2, 1, 16), "int4", steps=((2, 3),))


@pytest.mark.parametrize("scheme", ["int4", "w8a8"])
def test_the_start_up_check_covers_the_int8_head_of_other_schemes(scheme):
    class WrongInInt8(ReferenceBackend):
        def gated(self, weight, activation):
            right = super().gated(weight, activation)
            is_head = weight.value_type == "int8" and not weight.rounds_activations
            return lambda x: right(x) * (1.1 if is_head else 1)

    backend = WrongInInt8(torch.device("cpu"), torch.float32)
    with pytest.raises(SetupError, match="in its int8 gated matmul"):
        require_agreement(backend, spec_with_heads(2, 1, 16), scheme)


def test_an_int8_cache_loses_no_small_weight_beside_an_attention_sink(device):
    """The first token takes 90% of the attention and has no value. The others' values are small."""
    spec, length = spec_with_heads(1, 1, 16), 400
    qkv = torch.zeros(length, 3, 16)
    qkv[:, 0, 0], qkv[0, 1, 0], qkv[1:, 2] = 4, math.log(9 * (length - 1)), 0.02
    unrotated = torch.tensor([1.0, 0]).repeat_interleave(8).repeat(length, 1).to(device)
    backend = TritonBackend(device, torch.float16, torch.int8)
    cache = backend.allocate_cache(spec, CacheLayout((0,), 1, ((0, 0),)), 25)
    step = StepInput.of([0] * length, [length], [length], [[range(25)]])
    attended = cache.attention(step)(0, qkv.flatten(1).to(device, torch.float16), unrotated)
    assert attended[-1].tolist() == pytest.approx([0.002] * 16, rel=0.01)


@pytest.mark.long
def test_int8_with_speculative_decoding_gives_the_references_tokens(device, tiny_model):
    requests = [Request("a", [1, 2, 3] * 21 + [1], 8), Request("b", [7], 6)]
    options = EngineOptions(
        backend="triton", dtype="float32", quantize="int8", prompt_lookup=True, max_context=256
    )
    engine = load_engine(tiny_model, replace(options, max_batch_size=2, max_batch_tokens=100))
    reference = load_model(tiny_model, ReferenceBackend(device, torch.float32), quantize="int8")
    assert generate(engine, requests) == generate(new_engine(reference), requests)
    assert "weights int8" in engine.describe()
    assert "speculative decoding by prompt lookup" in engine.describe()


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["none", "int8", "int4", "w8a8", "fp8"])
@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("backend", ["triton", "auto", "flash"])
def test_bfloat16_through_the_whole_engine_agrees_with_the_reference(
    backend, cuda_graphs, quantize
):
    """Triton's interpreter cannot run bfloat16, so this test needs a GPU."""
    if backend == "flash":
        pytest.importorskip("flash_attn")
    options = EngineOptions(
        backend=backend, cuda_graphs=cuda_graphs, quantize=quantize, kv_cache_mb=2000
    )
    assert "the reference's choice" in check(FULL, QWEN3_06B, options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["30B-A3B", "gemma-4B", "8B-int4"])
def test_experts_windows_and_an_int8_cache_in_bfloat16_agree_with_the_reference(name):
    options = FULL.models[name].options(EngineOptions(kv_cache_mb=2000))
    assert "the reference's choice" in check(FULL, FULL.models[name].spec, options)


@pytest.mark.gpu
def test_experts_in_float32_leave_no_room_for_another_choice():
    options = EngineOptions(dtype="float32", cuda_graphs=False, kv_cache_mb=2000)
    assert "the worst is 0.00 " in check(replace(FULL, num_checked=24), QWEN3_30B_A3B, options)
