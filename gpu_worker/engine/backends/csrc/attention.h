// Paged attention that reads keys and values where they lie.
//
// The rows of a tile are (token, query head) pairs that share one KV head, so each load serves a
// whole group of heads in decoding, and several tokens as well in prefill.
#pragma once

#include <omp.h>

#include "tile.h"

namespace headrace {
namespace {

// One KV head of one sequence. A page's keys are blocks of [dimension][token], and its values are
// blocks of [token][dimension].
template <class T>
struct PagedHead {
  const Attention<T>& op;
  const Span& span;
  Index kv_head;

  Index area() const { return op.head_dim * kBlock; }
  T* keys(Index page) const {
    return op.cache + (span.pages[page] * op.kv_heads + kv_head) * 2 * area();
  }
  T* values(Index page) const { return keys(page) + area(); }
  const float* input(Index token, Index head) const {
    return op.qkv + ((span.first_row + token) * (op.heads + 2 * op.kv_heads) + head) * op.head_dim;
  }

  void rotate(float* __restrict to, Index token, Index head, float scale) const {
    const Index half = op.head_dim / 2;
    const float* from = input(token, head);
    const float* cos = op.rotary + (span.first_position + token) * op.head_dim;
    const float* sin = cos + half;
    for (Index i = 0; i < half; ++i) {
      to[i] = (from[i] * cos[i] - from[half + i] * sin[i]) * scale;
      to[half + i] = (from[half + i] * cos[i] + from[i] * sin[i]) * scale;
    }
  }
};

template <class T>
void append_span(const PagedHead<T>& head) {
  const Attention<T>& op = head.op;
  for (Index token = 0; token < head.span.tokens; ++token) {
    const Index position = head.span.first_position + token, slot = position % kBlock;
    float key[kMaxHeadDim];
    head.rotate(key, token, op.heads + head.kv_head, 1.f);
    const float* value = head.input(token, op.heads + op.kv_heads + head.kv_head);
    T *keys = head.keys(position / kBlock), *values = head.values(position / kBlock);
    for (Index first = 0; first < op.head_dim; first += kBlock) {
      UNROLLED for (Index i = 0; i < kBlock; ++i) {
        narrow(keys + first * kBlock + block_offset<T>(i, slot), key[first + i]);
        narrow(values + first * kBlock + block_offset<T>(slot, i), value[first + i]);
      }
    }
  }
}

// scores[page][row][16] = queries · keys. It writes a page too many if `pages` is odd.
template <Index Rows, class T>
void score(const PagedHead<T>& head, const Operand<T>* queries, Index pages, float* scores) {
  const auto keys = [&](Index page) { return head.keys(min(page, pages - 1)); };
  for (Index page = 0; page < pages; page += 2) {
    const T *left = keys(page), *right = keys(page + 1);
    for (Index lane = 0; lane < kBlock; lane += kLanes) {
      Tile<Rows> sums;
      for (Index block = 0; block < head.op.head_dim / kBlock; ++block) {
        const Index at = block * kBlockArea + block_offset<T>(0, lane);
        if (lane == 0) {
          prefetch(keys(page + 2) + at, kBlockArea * sizeof(T));
          prefetch(keys(page + 3) + at, kBlockArea * sizeof(T));
          prefetch(left + head.area() + at, kBlockArea * sizeof(T));
          prefetch(right + head.area() + at, kBlockArea * sizeof(T));
        }
        sums.add(queries + block * Rows * kBlock, left + at, right + at);
      }
      UNROLLED for (Index row = 0; row < Rows; ++row) {
        store(scores + (page * Rows + row) * kBlock + lane, sums.left[row]);
        store(scores + ((page + 1) * Rows + row) * kBlock + lane, sums.right[row]);
      }
    }
  }
}

// Turns one row's scores into weights on its first `visible` tokens, and returns their sum.
template <class O>
float exponentiate(float* scores, O* weights, Index page_stride, Index pages, Index visible) {
  for (Index token = visible; token < pages * kBlock; ++token)
    scores[token / kBlock * page_stride + token % kBlock] = -__builtin_inff();

  Floats peaks = load(scores), total = {};
  for (Index at = 0; at < pages * page_stride; at += page_stride)
    UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes)
      peaks = max(peaks, load(scores + at + lane));
  const float peak = max_of(peaks);
  for (Index at = 0; at < pages * page_stride; at += page_stride) {
    UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes) {
      const Floats weight = exp(load(scores + at + lane) - peak);
      store(weights + at + lane, weight);
      total += weight;
    }
  }
  return sum_of(total);
}

// outs[row] = weights · values * scales[row]. An odd last block is paired with itself.
template <Index Rows, class T>
void mix(const PagedHead<T>& head, const Operand<T>* weights, Index pages, const float* scales,
         float* const* outs) {
  for (Index left = 0; left < head.op.head_dim; left += 2 * kBlock) {
    const Index right = min(left + kBlock, head.op.head_dim - kBlock);
    for (Index lane = 0; lane < kBlock; lane += kLanes) {
      Tile<Rows> sums;
      for (Index page = 0; page < pages; ++page) {
        const T* values = head.values(page) + block_offset<T>(0, lane);
        sums.add(weights + page * Rows * kBlock, values + left * kBlock, values + right * kBlock);
      }
      UNROLLED for (Index row = 0; row < Rows; ++row) {
        store(outs[row] + left + lane, sums.left[row] * scales[row]);
        store(outs[row] + right + lane, sums.right[row] * scales[row]);
      }
    }
  }
}

template <class T>
void attend_span(const PagedHead<T>& head, float* scores, Operand<T>* weights) {
  const Attention<T>& op = head.op;
  const Span& span = head.span;
  const Index group = op.heads / op.kv_heads;
  for (Index first = 0; first < span.tokens * group; first += kTileRows) {
    const Index rows = min(kTileRows, span.tokens * group - first);
    alignas(64) Operand<T> queries[kTileRows * kMaxHeadDim];
    float *outs[kTileRows], scales[kTileRows];
    Index visible[kTileRows];
    for (Index row = 0; row < rows; ++row) {
      const Index token = (first + row) / group;
      const Index query_head = head.kv_head * group + (first + row) % group;
      float query[kMaxHeadDim];
      head.rotate(query, token, query_head, 1.f / __builtin_sqrtf(op.head_dim));
      pack_row(queries, rows, row, query, op.head_dim);
      outs[row] = op.out + ((span.first_row + token) * op.heads + query_head) * op.head_dim;
      visible[row] = span.first_position + token + 1;
    }

    const Index pages = ceil_div(visible[rows - 1], kBlock);
    with_rows(rows, [&]<Index Rows>() { score<Rows>(head, queries, pages, scores); });
    for (Index row = 0; row < rows; ++row)
      scales[row] = 1.f / exponentiate(scores + row * kBlock, weights + row * kBlock,
                                       rows * kBlock, pages, visible[row]);
    with_rows(rows, [&]<Index Rows>() { mix<Rows>(head, weights, pages, scales, outs); });
  }
}

template <class T>
void attention(const Attention<T>& op) {
  const Index area = (ceil_div(op.longest_context, kBlock) + 1) * kTileRows * kBlock;
  auto* memory = reinterpret_cast<float*>(workspace(omp_get_max_threads() * 2 * area * 4));

#pragma omp parallel
  {
    // All appends end before any read begins: a sequence may use a prefix that another writes
    // in this very step.
#pragma omp for schedule(static) collapse(2)
    for (Index kv_head = 0; kv_head < op.kv_heads; ++kv_head)
      for (Index span = 0; span < op.span_count; ++span)
        append_span<T>({op, op.spans[span], kv_head});

    float* scores = memory + omp_get_thread_num() * 2 * area;
#pragma omp for schedule(dynamic) collapse(2) nowait
    for (Index kv_head = 0; kv_head < op.kv_heads; ++kv_head)
      for (Index span = 0; span < op.span_count; ++span)
        attend_span<T>({op, op.spans[span], kv_head}, scores,
                       reinterpret_cast<Operand<T>*>(scores + area));
  }
}

}  // namespace
}  // namespace headrace
