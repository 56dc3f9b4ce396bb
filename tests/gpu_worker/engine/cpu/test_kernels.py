"""Tests of the C++ kernels against the reference backend, on each instruction set of this CPU."""

import random

import pytest
import torch

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.cpu.launcher import layout_of
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.config.rope import rotary_table
from tests.support.engines import (
    attention_input,
    check_the_adapters_kernels,
    next_logits,
    one_layer_cache,
    spec_with_heads,
)

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)


def assert_close(backend, actual, expected):
    tolerance = 1e-4 if backend.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def weight(columns, depth):
    return (torch.randn(columns, depth) / depth**0.5).bfloat16()


@pytest.mark.parametrize(("columns", "depth"), [(32, 16), (259, 96), (48, 1536)])
def test_matmul_and_lookup_match_the_reference(backend, columns, depth):
    w = weight(columns, depth)
    native, reference = backend.matrix(w), REFERENCE.matrix(w)
    for rows in (*range(35), 301):
        x = torch.randn(rows, depth)
        assert_close(backend, native(x), reference(x))
    indices = torch.tensor([columns - 1, 0, 17], dtype=torch.int32)
    assert native.rows(indices).equal(reference.rows(indices))


@pytest.mark.parametrize("activation", [None, "gelu", "silu"])
def test_a_matmul_with_a_bias_and_an_activation_matches_the_reference(backend, activation):
    w, bias, x = weight(75, 48), torch.randn(75), torch.randn(37, 48)
    actual, expected = (each.biased(w, bias, activation)(x) for each in (backend, REFERENCE))
    assert_close(backend, actual, expected)


def test_the_adapters_kernels_match_the_reference(backend):
    check_the_adapters_kernels(backend)


@pytest.mark.parametrize("shape", [(2, 1, 9, 16), (3, 2, 257, 72), (2, 3, 530, 64), (1, 1, 300, 8)])
def test_unmasked_attention_matches_the_reference(backend, shape):
    inputs = torch.randn(3, *shape)
    actual, expected = (each.attend_unmasked(*inputs, 0.2) for each in (backend, REFERENCE))
    assert_close(backend, actual, expected)


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
def test_weights_of_any_type_and_size_are_packed_alike(backend, stored):
    w, x = torch.randint(-99, 99, (2100, 32)) / 64, torch.randn(3, 32)
    assert backend.matrix(w.to(stored))(x).equal(backend.matrix(w.bfloat16())(x))


def test_a_nan_in_an_int8_cache_reaches_only_the_tokens_that_see_it(instruction_set):
    spec = spec_with_heads(1, 1, 16)
    backend = CpuBackend(torch.float32, instruction_set, kv_dtype=torch.int8)
    cache, rotary = one_layer_cache(backend, spec, 2), rotary_table(spec.rope, 16, 32)
    qkv = torch.randn(20, 48)
    qkv[9, 40] = torch.nan
    out = cache.attention(attention_input([20], [20], torch.tensor([[0, 1]])))(0, qkv, rotary)
    assert out.isnan().any(1).tolist() == [False] * 9 + [True] * 11


def test_matmul_stays_correct_when_interleaved_with_torch_matmuls(instruction_set):
    """Torch and the C++ kernels both configure the AMX tile registers, and must not conflict."""
    backend = CpuBackend(torch.bfloat16, instruction_set)
    w, x = weight(256, 256), torch.randn(40, 256)
    for _ in range(3):
        assert_close(backend, (x.bfloat16() @ w.T).float(), backend.matrix(w)(x))


@pytest.mark.parametrize("rows", [1, 7, 130])
def test_gated_matmul_matches_the_reference(backend, rows):
    gate, up, x = weight(112, 96), weight(112, 96), torch.randn(rows, 96)
    assert_close(backend, *(each.gated(torch.cat([gate, up]))(x) for each in (backend, REFERENCE)))


def test_gate_saturates_without_overflow(backend):
    x = torch.tensor([[1000.0] * 16, [-1000.0] * 16])
    out = backend.gated(torch.eye(16).repeat(2, 1))(x)
    assert_close(backend, out, torch.tensor([[1e6] * 16, [0.0] * 16]))


@pytest.mark.parametrize("rows", [1, 200])
def test_norm_adds_in_place(backend, rows):
    scales, residual, update = torch.randn(96), torch.randn(rows, 96), torch.randn(rows, 96)
    native, reference = residual.clone(), residual.clone()
    for addend in (None, update):
        expected = REFERENCE.norm(scales, 1e-5)(reference, addend)
        torch.testing.assert_close(backend.norm(scales, 1e-5)(native, addend), expected)
    assert native.equal(residual + update)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(2, 2, 16), (9, 3, 64), (8, 1, 128), (14, 1, 48)]
)
def test_attention_over_scattered_pages_matches_the_reference(backend, heads, kv_heads, head_dim):
    spec = spec_with_heads(heads, kv_heads, head_dim)
    rotary = rotary_table(spec.rope, spec.head_dim, 128)
    tables = torch.randperm(32).int().view(4, 8)
    caches = [one_layer_cache(each, spec, 32) for each in (backend, REFERENCE)]
    lengths = torch.zeros(4, dtype=torch.int32)
    for new_tokens in ([1, 15, 16, 50], [1, 1, 1, 1], [30, 1, 17, 77]):
        lengths = lengths + torch.tensor(new_tokens).int()
        batch = attention_input(new_tokens, lengths, tables)
        qkv = torch.randn(sum(new_tokens), (heads + 2 * kv_heads) * head_dim)
        actual, expected = (cache.attention(batch)(0, qkv, rotary) for cache in caches)
        assert_close(backend, actual, expected)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_attention_over_a_long_shared_prefix_matches_the_reference(backend, threads):
    """With 7 threads and few new tokens, the kernel also splits each context among threads."""
    torch.set_num_threads(threads)
    spec = spec_with_heads(6, 2, 32)
    rotary = rotary_table(spec.rope, spec.head_dim, 800)
    tables = torch.randperm(200).int().view(4, 50)
    tables[2, :35], tables[3, :17] = tables[0, :35], tables[0, :17]
    caches = [one_layer_cache(each, spec, 200) for each in (backend, REFERENCE)]
    lengths = torch.tensor([0, 0, 35 * 16, 17 * 16])
    for new_tokens in ([600, 255, 3, 250], [1, 1, 1, 1], [1, 1, 5, 1]):
        lengths = lengths + torch.tensor(new_tokens)
        batch, qkv = attention_input(new_tokens, lengths, tables), torch.randn(sum(new_tokens), 320)
        actual, expected = (cache.attention(batch)(0, qkv, rotary) for cache in caches)
        assert_close(backend, actual, expected)


def test_a_shared_prefix_is_read_once_for_all_decoding_sequences():
    tables = torch.arange(12 * 40).int().view(12, 40)
    apart = layout_of(attention_input([1] * 12, [600] * 12, tables))
    tables[0::2, :32], tables[1::2, :32] = tables[0, :32].clone(), tables[1, :32].clone()
    sharing = layout_of(attention_input([1] * 12, [600] * 12, tables))
    assert (apart.visits, sharing.visits) == (12 * 3, 2 * 2 + 12)


def test_logits_do_not_depend_on_prefix_sharing_or_threads(any_model):
    choices = random.Random(0).choices
    prefix = choices(range(259), k=530)
    prompts = [prefix[:length] + choices(range(259), k=9) for length in (530, 250, 530, 300)]
    together = next_logits(any_model, prompts)
    torch.set_num_threads(5)
    assert torch.cat([next_logits(any_model, [prompt], 200) for prompt in prompts]).equal(together)


def test_logits_do_not_depend_on_other_sequences_or_chunking(any_model):
    generator = random.Random(0)
    prompts = [generator.choices(range(259), k=length) for length in (1, 70, 16, 33)]
    alone = torch.cat([next_logits(any_model, [prompt]) for prompt in prompts])
    assert next_logits(any_model, prompts).equal(alone)
    assert next_logits(any_model, prompts, max_batch_tokens=7).equal(alone)
