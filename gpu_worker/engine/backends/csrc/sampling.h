// Samples a token from one row of logits, as torch_kernels.py does, but with no sort.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

constexpr Index kRun = 8 * kLanes;  // The vocabulary is scanned in runs of this many tokens.

// Loads kLanes logits. Lanes past the end of the row get -infinity, so they are never sampled.
ALWAYS_INLINE Floats load_logits(const float* logits, Index at, Index count) {
  if (at + kLanes <= count) return load(logits + at);
  Floats padded = broadcast(-kInfinity);
  for (Index lane = 0; at + lane < count; ++lane) padded[lane] = logits[at + lane];
  return padded;
}

inline Index argmax(const float* logits, Index count) {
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

// Returns the sum of the weights that are at least `lowest`, or their number if `Counts` is set.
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

// Returns the highest cutoff between `lowest` and 1 for which `measure` is still at least `goal`.
// Positive floats sort like their bit patterns, so a binary search of 30 rounds is exact.
template <bool Counts>
float highest_cutoff(const float* weights, Index count, float lowest, float goal) {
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

inline Index sample(const float* logits, Index count, const Sampling& sampling) {
  Index sampled = argmax(logits, count);
  if (sampling.temperature == 0) return sampled;

  const Index padded = ceil_div(count, kRun) * kRun;
  auto* weights = reinterpret_cast<float*>(workspace(Workspace::own, padded * sizeof(float)));
  const float peak = logits[sampled], inverse_temperature = 1 / sampling.temperature;
  for (Index at = 0; at < padded; at += kLanes)
    store(weights + at, exp((load_logits(logits, at, count) - peak) * inverse_temperature));

  float cutoff = 1e-36f;  // This value is above 0 and below every nonzero result of exp.
  if (0 < sampling.top_k && sampling.top_k < count)
    cutoff = highest_cutoff<true>(weights, padded, cutoff, sampling.top_k);
  if (sampling.top_p < 1)
    cutoff = highest_cutoff<false>(weights, padded, cutoff,
                                   sampling.top_p * measure<false>(weights, padded, cutoff));
  if (sampling.min_p > cutoff) cutoff = sampling.min_p;

  // Sample the first token whose cumulative probability reaches the random draw.
  double left = 0;
  for (Index first = 0; first < padded; first += kRun)
    left += measure<false>(weights + first, kRun, cutoff);
  left *= sampling.draw;
  for (Index first = 0; first < padded; first += kRun) {
    const float mass = measure<false>(weights + first, kRun, cutoff);
    if (mass >= left) {
      for (Index token = first; token < min(first + kRun, count) && left > 0; ++token)
        if (weights[token] >= cutoff) sampled = token, left -= weights[token];
      break;
    }
    left -= mass;
  }
  return sampled;
}

}  // namespace
}  // namespace headrace
