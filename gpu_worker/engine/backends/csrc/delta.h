// The recurrent layer of Qwen3.5 and Qwen3-Next: a short convolution, and the gated delta rule.
//
// Each value head keeps a matrix that maps keys to values. A token lets the matrix decay, corrects
// what it gives for the token's key, and then reads it with the token's query. The columns of the
// matrix never mix, so a block of them stays in the L1 cache while all of a prefill passes.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

// Convolves one sequence's rows of some channels, and moves their history on.
inline void convolve(const GatedDelta& op, Index sequence, Index first, Index count, float* out) {
  const Index channels = op.channels(), past = op.taps - 1;
  const Index begin = op.query_starts[sequence], end = op.query_starts[sequence + 1];
  float* history = op.histories + op.slots[sequence] * past * channels + first;
  const auto input = [&](Index row) {
    return row >= begin ? op.x + row * channels + first : history + (row - begin + past) * channels;
  };
  for (Index row = begin; row < end; ++row) {
    for (Index i = 0; i < count; i += kLanes) {
      Floats sum = {};
      for (Index tap = 0; tap <= past; ++tap)
        sum += load(input(row - past + tap) + i) * load(op.weights + tap * channels + first + i);
      store(out + row * channels + first + i, activate(Gate::silu, sum));
    }
  }
  for (Index i = 0; i < past; ++i)
    __builtin_memcpy(history + i * channels, input(end - past + i), count * sizeof(float));
}

// Gives a query or a key the Euclidean length `length`.
inline void rescale(float* head, Index size, float length) {
  const float factor = length / __builtin_sqrtf(sum_of_squares(head, size) + 1e-6f);
  for (Index i = 0; i < size; i += kLanes) store(head + i, load(head + i) * factor);
}

// Takes a [key_dim][16] block of a state through one token.
inline void advance(float* state, Index key_dim, const float* query, const float* key,
                    const float* value, float decay, float rate, float* out) {
  constexpr Index kVectors = kBlock / kLanes, kChains = 4;  // Several sums hide their latency.
  const auto sum_rows = [&](auto term, Floats* totals) {
    Floats sums[kChains][kVectors] = {};
    for (Index first = 0; first < key_dim; first += kChains)
      UNROLLED for (Index i = 0; i < kChains; ++i)
        UNROLLED for (Index v = 0; v < kVectors; ++v)
          sums[i][v] += term(first + i, v, state + (first + i) * kBlock + v * kLanes);
    UNROLLED for (Index v = 0; v < kVectors; ++v)
      totals[v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
  };
  Floats errors[kVectors], results[kVectors];
  sum_rows([&](Index row, Index, float* at) { return load(at) * key[row]; }, errors);
  UNROLLED for (Index v = 0; v < kVectors; ++v)
    errors[v] = (load(value + v * kLanes) - errors[v] * decay) * rate;
  sum_rows(
      [&](Index row, Index v, float* at) {
        const Floats updated = load(at) * decay + errors[v] * key[row];
        store(at, updated);
        return updated * query[row];
      },
      results);
  UNROLLED for (Index v = 0; v < kVectors; ++v) store(out + v * kLanes, results[v]);
}

inline void gated_delta(const GatedDelta& op, Index rows, Team& team) {
  const Index channels = op.channels(), keys = op.key_heads * op.key_dim;
  const Index heads = 2 * op.key_heads + op.value_heads;
  auto* mixed = reinterpret_cast<float*>(workspace(Workspace::common, 4 * rows * channels));
  parallel_for(team, op.sequences * heads, [&](Index item) {
    const Index sequence = item % op.sequences, head = item / op.sequences;
    if (const Index value_head = head - 2 * op.key_heads; value_head >= 0)
      return convolve(op, sequence, 2 * keys + value_head * op.value_dim, op.value_dim, mixed);
    convolve(op, sequence, head * op.key_dim, op.key_dim, mixed);
    const float length = head < op.key_heads ? 1 / __builtin_sqrtf(op.key_dim) : 1;
    for (Index row = op.query_starts[sequence]; row < op.query_starts[sequence + 1]; ++row)
      rescale(mixed + row * channels + head * op.key_dim, op.key_dim, length);
  });
  parallel_for(team, op.sequences * op.value_heads, [&](Index item) {
    const Index sequence = item % op.sequences, head = item / op.sequences;
    const Index key_head = head / (op.value_heads / op.key_heads);
    const Index width = op.value_heads * op.value_dim;
    for (Index column = head * op.value_dim; column < (head + 1) * op.value_dim; column += kBlock) {
      float* state = op.states + (op.slots[sequence] * width + column) * op.key_dim;
      for (Index row = op.query_starts[sequence]; row < op.query_starts[sequence + 1]; ++row) {
        const float *own = mixed + row * channels, *query = own + key_head * op.key_dim;
        advance(state, op.key_dim, query, query + keys, own + 2 * keys + column,
                op.decays[row * op.value_heads + head], op.rates[row * op.value_heads + head],
                op.out + row * width + column);
      }
    }
  });
}

}  // namespace
}  // namespace headrace
