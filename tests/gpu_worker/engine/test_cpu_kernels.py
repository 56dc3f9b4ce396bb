"""Every instruction set that this CPU can run, against the reference backend."""

import random

import numpy as np
import pytest
import torch

from gpu_worker.engine.backends._cpu_kernels import Layout, instruction_sets
from gpu_worker.engine.backends.cpu import CpuBackend
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.batch import Batch
from gpu_worker.engine.models.rope import rotary_table
from tests.support.engines import load_model, next_logits, spec_with_heads

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)


@pytest.fixture(
    params=[(name, dtype) for name in instruction_sets() for dtype in ("float32", "bfloat16")],
    ids="-".join,
)
def backend(request):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield CpuBackend(getattr(torch, request.param[1]), request.param[0])
    torch.set_num_threads(1)


def assert_close(backend, actual, expected):
    tolerance = 1e-4 if backend.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def weight(columns, depth):
    return (torch.randn(columns, depth) / depth**0.5).bfloat16()


@pytest.mark.parametrize(("columns", "depth"), [(32, 16), (259, 96), (48, 1536)])
def test_products(backend, columns, depth):
    w = weight(columns, depth)
    ours, reference = backend.matrix(w), REFERENCE.matrix(w)
    for rows in (0, *range(1, 15), 25, 301):
        x = torch.randn(rows, depth)
        assert_close(backend, ours(x), reference(x))
    indices = torch.tensor([columns - 1, 0, 17], dtype=torch.int32)
    assert ours.rows(indices).equal(reference.rows(indices))


@pytest.mark.parametrize("rows", [1, 7, 130])
def test_gated_product(backend, rows):
    gate, up, x = weight(112, 96), weight(112, 96), torch.randn(rows, 96)
    assert_close(backend, backend.gated(gate, up)(x), REFERENCE.gated(gate, up)(x))


def test_gate_saturates_without_overflow(backend):
    x = torch.tensor([[1000.0] * 16, [-1000.0] * 16])
    out = backend.gated(torch.eye(16), torch.eye(16))(x)
    assert_close(backend, out, torch.tensor([[1e6] * 16, [0.0] * 16]))


@pytest.mark.parametrize("rows", [1, 200])
def test_norm_adds_in_place(backend, rows):
    scales, residual, update = torch.randn(96), torch.randn(rows, 96), torch.randn(rows, 96)
    ours, theirs = residual.clone(), residual.clone()
    for addend in (None, update):
        expected = REFERENCE.norm(scales, 1e-5)(theirs, addend)
        torch.testing.assert_close(backend.norm(scales, 1e-5)(ours, addend), expected)
    assert ours.equal(residual + update)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(2, 2, 16), (9, 3, 64), (8, 1, 128), (14, 1, 48)]
)
def test_attention_over_scattered_pages(backend, heads, kv_heads, head_dim):
    spec = spec_with_heads(heads, kv_heads, head_dim)
    rotary, tables = rotary_table(spec, 128), torch.randperm(32).int().view(4, 8)
    caches = backend.allocate_cache(spec, 32), REFERENCE.allocate_cache(spec, 32)
    lengths = torch.zeros(4, dtype=torch.int32)
    for new_tokens in ([1, 15, 16, 50], [1, 1, 1, 1], [30, 1, 17, 77]):
        lengths = lengths + torch.tensor(new_tokens).int()
        starts = torch.tensor([0, *new_tokens]).cumsum(0).int()
        batch = Batch(torch.empty(0), starts, lengths, tables, torch.empty(0), new_tokens)
        qkv = torch.randn(sum(new_tokens), (heads + 2 * kv_heads) * head_dim)
        ours, expected = (cache.attention(batch)(0, qkv, rotary) for cache in caches)
        assert_close(backend, ours, expected)


def test_logits_do_not_depend_on_neighbours_or_chunking(backend, tiny_model):
    generator = random.Random(0)
    prompts = [generator.choices(range(259), k=length) for length in (1, 70, 16, 33)]
    model = load_model(tiny_model, backend)
    alone = torch.cat([next_logits(model, [prompt]) for prompt in prompts])
    assert next_logits(model, prompts).equal(alone)
    assert next_logits(model, prompts, max_batch_tokens=7).equal(alone)


def indices(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("starts", "lengths", "pages", "fault"),
    [
        ((0, 1), (1,), (-1,), "negative"),
        ((0, 1), (1,), (2,), "outside the cache"),
        ((0, 1), (17,), (0,), "longer than its page table"),
        ((0, 1), (20,), (0, 1), "outside rotary"),
        ((0, 2), (1,), (0,), "too many"),
        ((0, 2), (2,), (0,), "wrong shape"),
        ((0, 1, 2), (1,), (0,), "disagree"),
    ],
)
def test_a_bad_layout_never_reaches_a_kernel(starts, lengths, pages, fault):
    qkv, rotary, cache, out = (
        np.zeros(shape, np.float32) for shape in ((1, 48), (16, 16), (2, 1, 512), (1, 16))
    )
    attention = instruction_sets()["portable"].attention
    with pytest.raises(ValueError, match=fault):
        attention(
            qkv, rotary, cache, Layout(indices(*starts), indices(*lengths), indices(pages)), out
        )
