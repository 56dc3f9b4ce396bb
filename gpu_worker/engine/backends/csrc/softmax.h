// The softmax of attention, a segment of the context at a time.
//
// A row of scores has 16 for each of `count` pages, and the pages lie `stride` floats apart.
#pragma once

#include "vec.h"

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

  // Returns what `mixed` must be multiplied by, if the softmax also has a sink with this score.
  float factor(float sink) const {
    const float higher = peak > sink ? peak : sink;
    const Floats shrink = exp(Floats{peak - higher, sink - higher});
    return shrink[0] / (total * shrink[0] + shrink[1]);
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

inline float peak_of(const float* row, Index stride, Index count) {
  Floats peaks = load(row);
  for (Index at = 0; at < count * stride; at += stride)
    UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes)
      peaks = max(peaks, load(row + at + lane));
  return max_of(peaks);
}

// Replaces each score by limit * tanh(score / limit).
inline void cap(float* scores, Index stride, Index count, float limit) {
  for (Index at = 0; at < count * stride; at += stride) {
    UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes) {
      const Floats x = load(scores + at + lane), small = exp(max(x, -x) * (-2 / limit));
      const Floats size = limit * (1.f - small) / (1.f + small);
      store(scores + at + lane, x < 0 ? -size : size);
    }
  }
}

// Gives the tokens before `hidden`, and from `visible` onwards, no weight.
inline void mask(float* scores, Index stride, Index count, Index hidden, Index visible) {
  Ints lanes;
  UNROLLED for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  const auto mask_from = [&](Index first, Index end) {
    for (; first < end; first += kLanes) {
      float* at = scores + first / kBlock * stride + first % kBlock;
      const Ints tokens = lanes + int(first);
      const Ints is_seen = tokens >= int(hidden) && tokens < int(visible);
      store(at, is_seen ? load(at) : broadcast(-kInfinity));
    }
  };
  mask_from(0, hidden);
  mask_from(visible / kLanes * kLanes, count * kBlock);
}

// Turns one row's scores into unnormalised softmax weights, and returns their sum.
template <bool kIsCoarse, class Weight>
float exponentiate(const float* scores, Weight* weights, Index stride, Index count, float peak) {
  Floats total = {};
  for (Index at = 0; at < count * stride; at += stride) {
    UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes) {
      const Floats below = load(scores + at + lane) - peak;
      const Floats weight = kIsCoarse ? coarse_exp2(below * kLog2E) : exp(below);
      store(weights + at + lane, weight);
      total += weight;
    }
  }
  return sum_of(total);
}

}  // namespace
}  // namespace headrace
