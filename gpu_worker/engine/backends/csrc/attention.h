// Paged attention that reads keys and values in place, without gathering them first.
//
// The rows of a tile are (token, query head) pairs that read the same pages of one KV head. Each
// load thus serves all of that KV head's query heads, and also several tokens of a prefill or
// several sequences with a common prefix.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace headrace {
namespace {

// A group's packed queries. Their values are [block][row][16], and only int16 ones have scales.
template <class T>
struct Queries {
  Operand<T>* values;
  float* scales;

  Queries from(Index row) const { return {values + row * kBlock, scales + row}; }
};

// A page's keys are blocks of [dimension][token], and its values are blocks of [token][dimension].
template <class T>
struct KvHead {
  const Attention& op;
  const AttentionPlan& plan;
  const Index kv_head, head_dim = op.head_dim, q_per_kv = op.heads / op.kv_heads;
  const Index area = head_dim * kBlock;

  // An int8 cache is multiplied as it is, by queries and softmax weights that are rounded to int16.
  static constexpr bool kIsInt8 = std::is_integral_v<T>;
  const Index page_bytes = 2 * (area * sizeof(T) + (kIsInt8 ? kBlock * sizeof(float) : 0));

  // Returns the scales of an int8 page's keys, which those of its values follow.
  const float* scales_of(const void* page) const {
    return reinterpret_cast<const float*>(static_cast<const T*>(page) + 2 * area);
  }
  void* keys(Index page) const {
    return static_cast<char*>(op.cache) + (page * op.kv_heads + kv_head) * page_bytes;
  }
  const float* input(const Token& token, Index head) const {
    return op.qkv + (token.row * (op.heads + 2 * op.kv_heads) + head) * head_dim;
  }

  void rotate(float* to, const Token& token, Index head) const {
    // Half of a head is a multiple of 8 wide.
    using Eight = float __attribute__((vector_size(kLanes < 8 ? 16 : 32)));
    const Index half = head_dim / 2;
    const float* from = input(token, head);
    if (!op.rotary) return void(__builtin_memcpy(to, from, head_dim * sizeof(float)));
    const float* angles = op.rotary + token.position * head_dim;
    for (Index i = 0; i < half; i += sizeof(Eight) / sizeof(float)) {
      const Eight first = load<Eight>(from + i), second = load<Eight>(from + half + i);
      const Eight cos = load<Eight>(angles + i), sin = load<Eight>(angles + half + i);
      const Eight rotated[] = {first * cos - second * sin, second * cos + first * sin};
      __builtin_memcpy(to + i, rotated, sizeof(Eight));
      __builtin_memcpy(to + half + i, rotated + 1, sizeof(Eight));
    }
  }

  // Converts a key or a value to the cache's type, and returns its scale.
  float narrow_head(T* __restrict to, const float* from) const {
    const float scale = kIsInt8 ? largest_magnitude(from, head_dim) / 127 : 1;
    for (Index first = 0; first < head_dim; first += kBlock)
      for (Index i = 0; i < kBlock; ++i)
        narrow(to + first + i, kIsInt8 ? from[first + i] / scale : from[first + i]);
    return scale;
  }

  void append(const Token& token) const {
    alignas(64) float rotated[kMaxHeadDim];
    alignas(64) T key[kMaxHeadDim], value[kMaxHeadDim];
    rotate(rotated, token, op.heads + kv_head);
    const float key_scale = narrow_head(key, rotated);
    const float value_scale = narrow_head(value, input(token, op.heads + op.kv_heads + kv_head));
    T* page = static_cast<T*>(keys(token.pages[token.position / kBlock]));
    const Index slot = token.position % kBlock;
    T *key_column = page + block_offset<T>(0, slot);
    T *value_row = page + area + block_offset<T>(slot, 0);
    for (Index first = 0; first < head_dim; first += kBlock) {
      UNROLLED for (Index i = 0; i < kBlock; i += kInterleave<T>)
        __builtin_memcpy(key_column + (first + i) * kBlock, key + first + i,
                         kInterleave<T> * sizeof(T));
      UNROLLED for (Index i = 0; i < kBlock; ++i)
        value_row[first * kBlock + i * kInterleave<T>] = value[first + i];
    }
    if constexpr (kIsInt8) {
      float* scales = const_cast<float*>(scales_of(page));
      scales[slot] = key_scale, scales[kBlock + slot] = value_scale;
    }
  }

  // Asks for a group's rows of some heads, which are far apart and often in another core's cache.
  void prefetch_inputs(Index first_token, Index tokens, Index head, Index heads) const {
    for (Index token = first_token; token < first_token + tokens; ++token)
      prefetch(input(plan.tokens[token], head), heads * head_dim * sizeof(float));
  }

  void append_group(const Group& group) const {
    prefetch_inputs(group.first_token, group.tokens, op.heads + kv_head, 1);
    prefetch_inputs(group.first_token, group.tokens, op.heads + op.kv_heads + kv_head, 1);
    for (Index token = 0; token < group.tokens; ++token)
      append(plan.tokens[group.first_token + token]);
  }

  // Rotates and scales the queries, and packs them with space for a full group.
  __attribute__((noinline)) void pack_queries(Queries<T> to, Index first, Index tokens) const {
    prefetch_inputs(first, tokens, kv_head * q_per_kv, q_per_kv);
    const float factor = 1.f / __builtin_sqrtf(head_dim);
    for (Index token = first, row = 0; token < first + tokens; ++token) {
      for (Index head = kv_head * q_per_kv; head < (kv_head + 1) * q_per_kv; ++head, ++row) {
        alignas(64) float query[kMaxHeadDim];
        rotate(query, plan.tokens[token], head);
        float multiplier = factor;
        if constexpr (kIsInt8) {
          const float scale = int16_scale(query, head_dim);
          multiplier = 1 / scale, to.scales[row] = scale * factor;
        }
        pack_row(to.values, kGroupTokens * q_per_kv, row, query, head_dim, multiplier);
      }
    }
  }

  // Fills `found` with the pages that a visit reads, and returns their number. The remaining
  // entries of `found` repeat the last page.
  Index find_pages(const void** found, const Visit& visit) const {
    const Token* last = plan.tokens + visit.first_token;
    for (const Token* token = last; token < plan.tokens + visit.first_token + visit.tokens; ++token)
      if (token->last_visible > last->last_visible) last = token;
    const Index first_page = visit.segment * kSegmentPages, last_page = last->last_visible / kBlock;
    for (Index page = 0; page < kSegmentPages; ++page)
      found[page] = keys(last->pages[min(first_page + page, last_page)]);
    return min(last_page + 1 - first_page, kSegmentPages);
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

  // Multiplies one row of an int8 cache's scores by its query's scale, and by each key's.
  void scale_scores(float* row, Index stride, const void* const* pages, Index count,
                    float query_scale) const {
    for (Index page = 0; page < count; ++page, row += stride)
      UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes)
        store(row + lane, load(row + lane) * query_scale * load(scales_of(pages[page]) + lane));
  }

  // Folds the values' scales into a row's weights, rounds those to int16, and returns their scale.
  float round_weights(float* exact, std::int16_t* weights, Index stride, const void* const* pages,
                      Index count) const {
    Floats peaks = {};
    for (Index page = 0; page < count; ++page) {
      UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes) {
        // A masked token may have any scale left from the page's last owner, even NaN.
        float* at = exact + page * stride + lane;
        const Floats scales = load(scales_of(pages[page]) + kBlock + lane);
        store(at, load(at) == 0 ? Floats{} : load(at) * scales);
        peaks = larger_magnitude(peaks, load(at));
      }
    }
    const float scale = largest_magnitude(peaks) / 32767;
    for (Index at = 0; at < count * stride; at += stride)
      UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes)
        store(weights + at + lane, load(exact + at + lane) * (1 / scale));
    return scale;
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

  void attend(Index index, Queries<T> queries, Partials out) const {
    const Visit& visit = plan.visits[index];
    const Index all_rows = visit.tokens * q_per_kv, height = even_split(all_rows, kMostRows<T>);
    const void *pages[kSegmentPages], *next_pages[kSegmentPages];
    const Index passes = ceil_div(all_rows, height) * passes_for(height);
    const Index found = find_pages(pages, visit), slices = passes * found * head_dim / kBlock;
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
        visible[row] = min(token.last_visible + 1 - visit.segment * kSegment, kSegment);
        count = max(count, ceil_div(visible[row], kBlock));
      }
      alignas(64) float scores[kMostRows<T> * kSegment];
      alignas(64) Operand<T> weights[kMostRows<T> * kSegment];
      const Index stride = rows * kBlock;
      score(rows, queries.from(first).values, pages, count, scores, ahead);
      // All peaks are found before any is used, so that the rows' reductions overlap.
      for (Index row = 0; row < rows; ++row) {
        float* own = scores + row * kBlock;
        if constexpr (kIsInt8) scale_scores(own, stride, pages, count, queries.scales[first + row]);
        if (op.softcap) cap(own, stride, count, op.softcap);
        mask(own, stride, count, hidden[row], visible[row]);
        out[first + row].peak = peak_of(own, stride, count);
      }
      [[maybe_unused]] float weight_scales[kMostRows<T>];
      for (Index row = 0; row < rows; ++row) {
        Partial& partial = out[first + row];
        float* own = scores + row * kBlock;
        if constexpr (kIsInt8) {
          partial.total = exponentiate<false>(own, own, stride, count, partial.peak);
          weight_scales[row] = round_weights(own, weights + row * kBlock, stride, pages, count);
        } else {
          partial.total = exponentiate<std::is_same_v<T, bfloat16>>(own, weights + row * kBlock,
                                                                    stride, count, partial.peak);
        }
      }
      mix(rows, weights, pages, count, out.from(first), ahead);
      for (Index row = 0; kIsInt8 && row < rows; ++row) {
        float* mixed = out[first + row].mixed;
        for (Index i = 0; i < head_dim; i += kLanes)
          store(mixed + i, load(mixed + i) * weight_scales[row]);
      }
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
      const Index head = kv_head * q_per_kv + row % q_per_kv;
      const float factor = op.sinks ? totals[row].factor(op.sinks[head]) : 1.f / totals[row].total;
      float* out = op.out + (token.row * op.heads + head) * head_dim;
      for (Index i = 0; i < head_dim; i += kLanes)
        store(out + i, load(totals[row].mixed + i) * factor);
    }
  }
};

// The scratch space of one item, which has room for the rows of a full group.
template <class T>
struct Scratch {
  Index rows, stride;
  Partials totals{workspace(Workspace::own, 3 * rows * stride), stride};
  Partials results = totals.from(rows);
  float* scales = reinterpret_cast<float*>(results.from(rows).memory);
  Queries<T> queries{reinterpret_cast<Operand<T>*>(scales + rows), scales};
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
        head.attend(visit, own.queries.from(skipped), own.results);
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
    const Queries<T> queries = Scratch<T>{rows, stride}.queries;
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
    head.append_group(appending.groups[item % appending.group_count]);
  });
  if (attending.group_count) attend_all<T>(op, attending, team);
}

inline void attention(const Attention& op, const AttentionPlan& appending,
                      const AttentionPlan& attending, Team& team) {
  const auto typed = op.format == Format::bfloat16 ? append_and_attend<bfloat16>
                     : op.format == Format::int8   ? append_and_attend<std::int8_t>
                                                   : append_and_attend<float>;
  typed(op, appending, attending, team);
}

}  // namespace
}  // namespace headrace
