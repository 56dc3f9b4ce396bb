// Paged attention that reads keys and values in place, without gathering them first.
//
// The rows of a tile are (token, query head) pairs that read the same pages of one KV head. Each
// load thus serves all of that KV head's query heads, and also several tokens of a prefill or
// several sequences with a common prefix.
#pragma once

#include "tile.h"
#include "unpack.h"

namespace headrace {
namespace {

// The online-softmax state of one row over some segments: the highest score, the sum of the softmax
// weights, and the weighted sum of the values, which is not yet divided by `total`.
struct Partial {
  float peak, total;
  alignas(64) float mixed[];

  static Index bytes(Index head_dim) { return sizeof(Partial) + head_dim * sizeof(float); }

  // This function is never inlined, so that its rounding is the same for every caller.
  __attribute__((noinline)) void merge(const Partial& next, Index head_dim) {
    const float higher = peak > next.peak ? peak : next.peak;
    const Floats shrink = exp(Floats{peak - higher, next.peak - higher});
    for (Index i = 0; i < head_dim; i += kLanes)
      store(mixed + i, load(mixed + i) * shrink[0] + load(next.mixed + i) * shrink[1]);
    peak = higher, total = total * shrink[0] + next.total * shrink[1];
  }
};

struct Partials {
  std::byte* memory;
  Index stride;

  Partial& operator[](Index row) const {
    return *reinterpret_cast<Partial*>(memory + row * stride);
  }
  Partials from(Index row) const { return {memory + row * stride, stride}; }
};

// A page's keys are blocks of [dimension][token], and its values are blocks of [token][dimension].
template <class T>
struct KvHead {
  const Attention& op;
  const AttentionPlan& plan;
  const Index kv_head, head_dim = op.head_dim, q_per_kv = op.heads / op.kv_heads;
  const Index area = head_dim * kBlock;

  // An int8 cache has the layout of float32 blocks, and is widened to those before it is read.
  const bool is_int8 = op.format == Format::int8;
  const Index page_bytes = is_int8 ? 2 * (area + kBlock * sizeof(float)) : 2 * area * sizeof(T);

  void* keys(Index page) const {
    return static_cast<char*>(op.cache) + (page * op.kv_heads + kv_head) * page_bytes;
  }
  const float* input(const Token& token, Index head) const {
    return op.qkv + (token.row * (op.heads + 2 * op.kv_heads) + head) * head_dim;
  }

  void rotate(float* __restrict to, const Token& token, Index head) const {
    const Index half = head_dim / 2;
    const float *from = input(token, head), *cos = op.rotary + token.position * head_dim;
    const float* sin = cos + half;
    for (Index i = 0; i < half; ++i) {
      to[i] = from[i] * cos[i] - from[half + i] * sin[i];
      to[half + i] = from[half + i] * cos[i] + from[i] * sin[i];
    }
  }

  void append(const Token& token) const {
    float key[kMaxHeadDim];
    rotate(key, token, op.heads + kv_head);
    const float* value = input(token, op.heads + op.kv_heads + kv_head);
    T* page = static_cast<T*>(keys(token.pages[token.position / kBlock]));
    const Index slot = token.position % kBlock;
    if (is_int8) return append_rounded(reinterpret_cast<std::int8_t*>(page), slot, key, value);
    for (Index first = 0; first < head_dim; first += kBlock) {
      UNROLLED for (Index i = 0; i < kBlock; ++i) {
        narrow(page + first * kBlock + block_offset<T>(i, slot), key[first + i]);
        narrow(page + area + first * kBlock + block_offset<T>(slot, i), value[first + i]);
      }
    }
  }

  void append_rounded(std::int8_t* page, Index slot, const float* key, const float* value) const {
    const auto scale_of = [&](const float* head) {
      Floats peaks = broadcast(1e-28f);
      for (Index i = 0; i < head_dim; i += kLanes)
        peaks = max(max(load(head + i), -load(head + i)), peaks);
      return max_of(peaks) / 127;
    };
    const auto round = [](float x) { return std::int8_t(load<std::int32_t>(&(x += kRounder))); };
    float* scales = reinterpret_cast<float*>(page + 2 * area) + slot;
    const float key_scale = scales[0] = scale_of(key);
    const float value_scale = scales[kBlock] = scale_of(value);
    for (Index i = 0; i < head_dim; ++i) {
      page[i * kBlock + slot] = round(key[i] / key_scale);
      page[area + i / kBlock * kBlockArea + slot * kBlock + i % kBlock] =
          round(value[i] / value_scale);
    }
  }

  // Widens the first `count` pages of an int8 cache, and points `pages` at the copies.
  void widen_pages(const void** pages, Index count) const {
    auto* wide = reinterpret_cast<float*>(
        workspace(Workspace::unpacked, kSegmentPages * 2 * area * sizeof(float)));
    for (Index page = 0; page < count; ++page) {
      const auto* values = static_cast<const std::int8_t*>(pages[page]);
      const auto* scales = reinterpret_cast<const float*>(values + 2 * area);
      float* to = wide + page * 2 * area;
      for (Index i = 0; i < area; i += kLanes) {
        store(to + i, as_floats(load_as_ints(values + i)) * load(scales + i % kBlock));
        store(to + area + i,
              as_floats(load_as_ints(values + area + i)) * scales[kBlock + i / kBlock % kBlock]);
      }
    }
    for (Index page = 0; page < kSegmentPages; ++page)
      pages[page] = wide + min(page, count - 1) * 2 * area;
  }

  // Rotates and scales the queries, and packs them as [block][row][16] with space for a full group.
  __attribute__((noinline)) void pack_queries(Operand<T>* to, Index first, Index tokens) const {
    for (Index row = 0; row < tokens * q_per_kv; ++row) {
      float query[kMaxHeadDim];
      rotate(query, plan.tokens[first + row / q_per_kv], kv_head * q_per_kv + row % q_per_kv);
      pack_row(to, kGroupTokens * q_per_kv, row, query, head_dim, 1.f / __builtin_sqrtf(head_dim));
    }
  }

  // Fills `found` with the pages that a visit reads, and returns their number. The remaining
  // entries of `found` repeat the last page.
  Index find_pages(const void** found, const Visit& visit) const {
    const Token* last = plan.tokens + visit.first_token;
    for (const Token* token = last; token < plan.tokens + visit.first_token + visit.tokens; ++token)
      if (token->position > last->position) last = token;
    for (Index page = 0; page < kSegmentPages; ++page)
      found[page] =
          keys(last->pages[min(visit.segment * kSegmentPages + page, last->position / kBlock)]);
    return min(last->position / kBlock + 1 - visit.segment * kSegmentPages, kSegmentPages);
  }

  // Computes scores[page][row][16] = queries · keys. Pages are taken in pairs, so an odd `count`
  // writes one extra page of scores.
  void score(Index rows, const Operand<T>* queries, const void* const* pages, Index count,
             float* scores, Prefetcher& ahead) const {
    for (Index page = 0; page < count; page += 2) {
      const Index gap = static_cast<const T*>(pages[page + 1]) - static_cast<const T*>(pages[page]);
      multiply_tile<T>({.rows = rows, .slices = head_dim / kBlock,
                   .x = queries, .x_step = kGroupTokens * q_per_kv * kBlock,
                   .base = pages + page, .offset_step = kBlockArea, .to_right_block = gap,
                   .out = scores + page * rows * kBlock, .out_step = kBlock,
                   .to_right_out = rows * kBlock},
                  ahead);
    }
  }

  // Turns one row's scores into unnormalised softmax weights. Tokens before `hidden` and from
  // `visible` onwards are masked.
  static void exponentiate(float* scores, Operand<T>* weights, Index stride, Index count,
                           Index hidden, Index visible, Partial& partial) {
    for (Index token = 0; token < hidden; ++token)
      scores[token / kBlock * stride + token % kBlock] = -kInfinity;
    for (Index token = visible; token < count * kBlock; ++token)
      scores[token / kBlock * stride + token % kBlock] = -kInfinity;

    Floats peaks = load(scores), total = {};
    for (Index at = 0; at < count * stride; at += stride)
      UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes)
        peaks = max(peaks, load(scores + at + lane));
    const float peak = max_of(peaks);
    for (Index at = 0; at < count * stride; at += stride) {
      UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes) {
        const Floats weight = exp(load(scores + at + lane) - peak);
        store(weights + at + lane, weight);
        total += weight;
      }
    }
    partial.peak = peak, partial.total = sum_of(total);
  }

  // Computes mixed = weights · values. Blocks are taken in pairs, so an odd last block is paired
  // with itself.
  void mix(Index rows, const Operand<T>* weights, const void* const* pages, Index count,
           Partials out, Prefetcher& ahead) const {
    for (Index left = 0; left < head_dim; left += kStrip) {
      const Index gap = left + kBlock < head_dim ? kBlock : 0;
      multiply_tile<T>({.rows = rows, .slices = count,
                   .x = weights, .x_step = rows * kBlock,
                   .base = pages, .base_step = 1, .offset = area + left * kBlock,
                   .to_right_block = gap * kBlock,
                   .out = out[0].mixed + left, .out_step = out.stride / Index(sizeof(float)),
                   .to_right_out = gap},
                  ahead);
    }
  }

  void attend(Index index, const Operand<T>* queries, Partials out) const {
    const Visit& visit = plan.visits[index];
    const Index all_rows = visit.tokens * q_per_kv, height = even_split(all_rows, kMostRows<T>);
    const void *pages[kSegmentPages], *next_pages[kSegmentPages];
    const Index passes = ceil_div(all_rows, height) * passes_for(height);
    const Index found = find_pages(pages, visit), slices = passes * found * head_dim / kBlock;
    if (is_int8) widen_pages(pages, found);
    const KvHead next_head{op, plan, (kv_head + (index + 1) / plan.visit_count) % op.kv_heads};
    const Index next =
        next_head.find_pages(next_pages, plan.visits[(index + 1) % plan.visit_count]);
    Prefetcher ahead(next_pages, next, page_bytes, slices);
    for (Index first = 0; first < all_rows; first += height) {
      const Index rows = min(height, all_rows - first);
      Index hidden[kMostRows<T>], visible[kMostRows<T>], count = 0;
      for (Index row = 0; row < rows; ++row) {
        const Token& token = plan.tokens[visit.first_token + (first + row) / q_per_kv];
        hidden[row] = token.first_visible - visit.segment * kSegment;
        visible[row] = min(token.position + 1 - visit.segment * kSegment, kSegment);
        count = max(count, ceil_div(visible[row], kBlock));
      }
      alignas(64) float scores[kMostRows<T> * kSegment];
      alignas(64) Operand<T> weights[kMostRows<T> * kSegment];
      score(rows, queries + first * kBlock, pages, count, scores, ahead);
      for (Index row = 0; row < rows; ++row)
        exponentiate(scores + row * kBlock, weights + row * kBlock, rows * kBlock, count,
                     hidden[row], visible[row], out[first + row]);
      mix(rows, weights, pages, count, out.from(first), ahead);
    }
  }

  // Merges the partial results of a group's visits, and writes the group's rows of `op.out`.
  // `result_of(visit)` returns the partial results of one visit.
  template <class ResultOf>
  void gather(const Group& group, Partials totals, ResultOf result_of) const {
    for (Index index = group.first_visit; index < group.first_visit + group.visits; ++index) {
      const Visit& visit = plan.visits[index];
      const Partials results = result_of(index);
      const Partials so_far = totals.from((visit.first_token - group.first_token) * q_per_kv);
      for (Index token = 0, row = 0; token < visit.tokens; ++token, row += q_per_kv) {
        if (plan.tokens[visit.first_token + token].first_visible / kSegment == visit.segment)
          __builtin_memcpy(so_far.from(row).memory, results.from(row).memory,
                           q_per_kv * results.stride);
        else
          for (Index i = row; i < row + q_per_kv; ++i) so_far[i].merge(results[i], head_dim);
      }
    }
    for (Index row = 0; row < group.tokens * q_per_kv; ++row) {
      const Token& token = plan.tokens[group.first_token + row / q_per_kv];
      float* out = op.out + (token.row * op.heads + kv_head * q_per_kv + row % q_per_kv) * head_dim;
      for (Index i = 0; i < head_dim; i += kLanes)
        store(out + i, load(totals[row].mixed + i) * (1.f / totals[row].total));
    }
  }
};

// The scratch space of one item, which has room for the rows of a full group.
template <class T>
struct Scratch {
  Index rows, stride;
  Partials totals{workspace(Workspace::own, 3 * rows * stride), stride};
  Partials results = totals.from(rows);
  Operand<T>* queries = reinterpret_cast<Operand<T>*>(results.from(rows).memory);
};

template <class T>
void attend_all(const Attention& op, const AttentionPlan& plan, Team& team) {
  const Index q_per_kv = op.heads / op.kv_heads, rows = kGroupTokens * q_per_kv;
  const Index stride = Partial::bytes(op.head_dim), groups = plan.group_count;

  if (op.kv_heads * groups >= 2 * team.size) {
    return parallel_for(team, op.kv_heads * groups, [&](Index item) {
      const KvHead<T> head{op, plan, item / groups};
      const Group& group = plan.groups[item % groups];
      const Scratch<T> own{rows, stride};
      head.pack_queries(own.queries, group.first_token, group.tokens);
      head.gather(group, own.totals, [&](Index visit) {
        const Index skipped = (plan.visits[visit].first_token - group.first_token) * q_per_kv;
        head.attend(visit, own.queries + skipped * kBlock, own.results);
        return own.results;
      });
    });
  }

  // There are too few groups to keep all threads busy, as with one long sequence. So the threads
  // divide the visits among them, and merge the results afterwards.
  const Visit& last = plan.visits[plan.visit_count - 1];
  const Index rows_per_head = (last.tokens_before + last.tokens) * q_per_kv;
  const Partials all{workspace(Workspace::common, op.kv_heads * rows_per_head * stride), stride};
  const auto results_of = [&](Index kv_head, Index visit) {
    return all.from(kv_head * rows_per_head + plan.visits[visit].tokens_before * q_per_kv);
  };
  parallel_for(team, op.kv_heads * plan.visit_count, [&](Index item) {
    const KvHead<T> head{op, plan, item / plan.visit_count};
    const Index visit = item % plan.visit_count;
    Operand<T>* queries = Scratch<T>{rows, stride}.queries;
    head.pack_queries(queries, plan.visits[visit].first_token, plan.visits[visit].tokens);
    head.attend(visit, queries, results_of(head.kv_head, visit));
  });
  parallel_for(team, op.kv_heads * groups, [&](Index item) {
    const KvHead<T> head{op, plan, item / groups};
    head.gather(plan.groups[item % groups], Scratch<T>{rows, stride}.totals,
                [&](Index visit) { return results_of(head.kv_head, visit); });
  });
}

// All keys and values are appended before any are read, because a sequence may read a prefix that
// another sequence writes in the same step.
template <class T>
void append_and_attend(const Attention& op, const AttentionPlan& appending,
                       const AttentionPlan& attending, Team& team) {
  parallel_for(team, op.kv_heads * appending.group_count, [&](Index item) {
    const KvHead<T> head{op, appending, item / appending.group_count};
    const Group& group = appending.groups[item % appending.group_count];
    for (Index token = 0; token < group.tokens; ++token)
      head.append(appending.tokens[group.first_token + token]);
  });
  if (attending.group_count) attend_all<T>(op, attending, team);
}

inline void attention(const Attention& op, const AttentionPlan& appending,
                      const AttentionPlan& attending, Team& team) {
  const auto typed =
      op.format == Format::bfloat16 ? append_and_attend<bfloat16> : append_and_attend<float>;
  typed(op, appending, attending, team);
}

}  // namespace
}  // namespace headrace
