"""A test double, in plain torch, of the two flash-attn 2 functions that the engine calls.

The double checks its inputs by flash-attn's rules, and accepts only the arguments that it
implements. So it tests the engine's calls, but not flash-attn's kernels.
"""

import torch
import torch.nn.functional as F


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, block_table, causal=False, window_size=(-1, -1)
):
    assert q.dim() == 4, "q is (batch, seqlen_q, heads, head_dim)"
    _check_pages(q, k_cache, v_cache, block_table, batch_size=len(q))
    _check_indices(cache_seqlens, len(q))
    sequences = zip(q, cache_seqlens, block_table, strict=True)
    return torch.stack(
        [_attend(*each, k_cache, v_cache, causal, window_size) for each in sequences]
    )


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    causal=False,
    window_size=(-1, -1),
    block_table=None,
):
    assert q.dim() == 3, "q is (total_q, heads, head_dim)"
    batch_size = len(cu_seqlens_q) - 1
    if block_table is None:
        assert k.dim() == 3, "k is (total_k, kv_heads, head_dim)"
        assert len(k) == cu_seqlens_k[-1]
        _check_heads(q, k, v)
        # Each key is taken as a page of one token.
        k, v = k.unsqueeze(1), v.unsqueeze(1)
        block_table = torch.arange(len(k)).split(cu_seqlens_k.diff().tolist())
    else:
        _check_pages(q, k, v, block_table, batch_size)
    for starts, longest in ((cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k)):
        _check_indices(starts, batch_size + 1)
        assert starts[0] == 0
        assert type(longest) is int
        assert starts.diff().max() <= longest
    queries = q.split(cu_seqlens_q.diff().tolist())
    sequences = zip(queries, cu_seqlens_k.diff(), block_table, strict=True)
    return torch.cat([_attend(*each, k, v, causal, window_size) for each in sequences])


def _check_heads(q, keys, values):
    kv_heads, head_dim = keys.shape[-2:]
    assert q.dtype == keys.dtype == values.dtype
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert values.shape == keys.shape
    assert q.shape[-1] == head_dim <= 256
    assert head_dim % 8 == 0
    assert q.shape[-2] % kv_heads == 0
    assert all(tensor.stride(-1) == 1 for tensor in (q, keys, values))


def _check_pages(q, keys, values, block_table, batch_size):
    _check_heads(q, keys, values)
    num_pages, page_size, _, _ = keys.shape
    assert batch_size > 0
    assert page_size % 256 == 0
    assert block_table.stride(-1) == 1
    assert (block_table.dtype, block_table.dim(), len(block_table)) == (torch.int32, 2, batch_size)
    assert ((block_table >= 0) & (block_table < num_pages)).all()


def _check_indices(tensor, length):
    assert (tensor.dtype, tensor.shape) == (torch.int32, (length,))
    assert tensor.is_contiguous()


def _attend(queries, length, pages, keys, values, causal, window_size):
    assert 0 < length <= len(pages) * keys.shape[1]
    k, v = (cache[pages].flatten(0, 1)[:length] for cache in (keys, values))
    visible = torch.ones(len(queries), length, dtype=torch.bool)
    # flash-attn aligns the causal mask with the bottom right corner.
    if causal:
        visible = visible.tril(length - len(queries))
    before, after = window_size
    if before >= 0:
        visible = visible.triu(length - len(queries) - before)
    if after >= 0:
        visible = visible.tril(length - len(queries) + after)
    q, k, v = (each.float().transpose(0, 1) for each in (queries, k, v))
    attended = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return attended.transpose(0, 1).to(queries.dtype)
