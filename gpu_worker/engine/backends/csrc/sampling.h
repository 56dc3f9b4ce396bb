// Chooses a token from one row of logits, as sampler.py does, but without sorting the vocabulary.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

constexpr Index kRun = 8 * kLanes;  // tokens whose weights are summed in one go

// Past the end of the row, tokens are impossible.
ALWAYS_INLINE Floats load_logits(const float* logits, Index at, Index count) {
  if (at + kLanes <= count) return load(logits + at);
  Floats padded = broadcast(-kInfinity);
  for (Index lane = 0; at + lane < count; ++lane) padded[lane] = logits[at + lane];
  return padded;
}

inline Index likeliest(const float* logits, Index count) {
  Index best = 0;
  float peak = -kInfinity;
  for (Index first = 0; first < count; first += kRun) {
    Floats peaks = broadcast(-kInfinity);
    UNROLLED for (Index at = 0; at < kRun; at += kLanes)
      peaks = max(load_logits(logits, first + at, count), peaks);
    if (const float highest = max_of(peaks); highest > peak) best = first, peak = highest;
  }
  while (best + 1 < count && logits[best] != peak) ++best;
  return best;
}

// The sum of the weights that reach `lowest`, or how many do.
template <bool Counts>
ALWAYS_INLINE float measure(const float* weights, Index count, float lowest) {
  Floats sums[4] = {};
  for (Index first = 0; first < count; first += 4 * kLanes) {
    UNROLLED for (Index v = 0; v < 4; ++v) {
      const Floats weight = load(weights + first + v * kLanes);
      sums[v] += weight >= lowest ? (Counts ? broadcast(1) : weight) : Floats{};
    }
  }
  return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The highest cut, from `lowest` to 1, that keeps a measure of `goal`. Positive floats are ordered
// as their bits are, so 30 halvings find it exactly.
template <bool Counts>
float highest_cut(const float* weights, Index count, float lowest, float goal) {
  std::uint32_t low = load<std::uint32_t>(&lowest), high = 0x3f800000;
  while (low < high) {
    const std::uint32_t middle = (low + high + 1) / 2;
    if (measure<Counts>(weights, count, load<float>(&middle)) >= goal)
      low = middle;
    else
      high = middle - 1;
  }
  return load<float>(&low);
}

inline Index choose(const float* logits, Index count, const Sampling& sampling) {
  Index chosen = likeliest(logits, count);
  if (sampling.temperature == 0) return chosen;

  const Index padded = ceil_div(count, kRun) * kRun;
  auto* weights = reinterpret_cast<float*>(workspace(Workspace::own, padded * sizeof(float)));
  const float peak = logits[chosen], sharpness = 1 / sampling.temperature;
  for (Index at = 0; at < padded; at += kLanes)
    store(weights + at, exp((load_logits(logits, at, count) - peak) * sharpness));

  float cut = 1e-36f;  // above 0, and below every other result of exp
  if (0 < sampling.top_k && sampling.top_k < count)
    cut = highest_cut<true>(weights, padded, cut, sampling.top_k);
  if (sampling.top_p < 1)
    cut = highest_cut<false>(weights, padded, cut,
                             sampling.top_p * measure<false>(weights, padded, cut));
  if (sampling.min_p > cut) cut = sampling.min_p;

  // The first token whose running total reaches the draw.
  double left = 0;
  for (Index first = 0; first < padded; first += kRun)
    left += measure<false>(weights + first, kRun, cut);
  left *= sampling.draw;
  for (Index first = 0; first < padded; first += kRun) {
    const float mass = measure<false>(weights + first, kRun, cut);
    if (mass >= left) {
      for (Index token = first; token < min(first + kRun, count) && left > 0; ++token)
        if (weights[token] >= cut) chosen = token, left -= weights[token];
      break;
    }
    left -= mass;
  }
  return chosen;
}

}  // namespace
}  // namespace headrace
