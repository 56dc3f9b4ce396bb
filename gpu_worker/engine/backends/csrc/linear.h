// Matmuls over packed weights, fused with the norm before them and the gate or addition after them.
#pragma once

#include "bytes.h"
#include "dense.h"
#include "grouped.h"
#include "norm.h"

#ifdef WINOGRAD
#include "winograd.h"
#endif

namespace headrace {
namespace {

// A band is as many activation rows as stay in the L2 cache while the weights stream past. CPUs
// with AVX-512 have an L2 cache that is at least twice as large.
constexpr Index kBandBytes = (kLanes == 16 ? 256 : 128) << 10, kMinBandRows = 96;

#ifdef WINOGRAD
template <class T>
using IntegerWeights = WinogradWeights<T>;
#else
template <class T>
using IntegerWeights = DenseWeights<T>;
#endif

// Calls body.operator()<Weights>() with the kind of weights that a matrix has. Each kind has:
// - `kRows`, the most rows in a tile of activations, and `row_bytes`, the space that each takes;
// - `pack`, which writes one row into a tile, and returns the scale that its results need;
// - `multiply`, which multiplies a tile by the object's strip, and gives [row][kStrip] floats.
template <class Body>
auto with_kind(const Matrix& matrix, const Body& body) {
  const ValueType values = matrix.packing.value_type;
  switch (matrix.format) {
    case Format::float32:
      return body.template operator()<DenseWeights<float>>();
    case Format::bfloat16:
      return body.template operator()<DenseWeights<bfloat16>>();
    case Format::int16:
      if (values == ValueType::int4) return body.template operator()<GroupedWeights<4>>();
      if (values == ValueType::fp4) return body.template operator()<GroupedWeights<4, true>>();
      if (values == ValueType::int8) return body.template operator()<GroupedWeights<8>>();
      return body.template operator()<IntegerWeights<std::int16_t>>();
    case Format::w8a8:
      if constexpr (kHasVnni) return body.template operator()<ByteWeights>();
      __builtin_trap();  // Program::run refuses this format.
    default:
      return body.template operator()<IntegerWeights<std::int8_t>>();
  }
}

inline Index packed_row_bytes(const Matrix& matrix) {
  return with_kind(matrix, [&]<class Weights>() { return Weights::row_bytes(matrix); });
}

// Applies the scales, biases and gate to a tile's sums, and stores or adds them to the output.
// A strip gives kColumns outputs, which is half of its columns if it is gated.
template <Index kColumns>
void finish(const Linear& op, Index strip, Index rows, const float* row_scales,
            float (*sums)[kStrip], float* out) {
  const Matrix& matrix = *op.matrix;
  const Index width = matrix.width, inside = min(kColumns, width - strip * kColumns);
  const Gate gate = matrix.gate, activation = matrix.activation;
  const bool accumulates = op.accumulates;
  Floats scales[kStrip / kLanes], biases[kStrip / kLanes] = {};
  UNROLLED for (Index v = 0; v < kStrip / kLanes; ++v) {
    scales[v] = load(matrix.scales + strip * kStrip + v * kLanes);
    if (matrix.biases) biases[v] = load(matrix.biases + strip * kStrip + v * kLanes);
  }
  for (Index row = 0; row < rows; ++row, out += width) {
    const auto result = [&](Index v) {
      return load(sums[row] + v * kLanes) * row_scales[row] * scales[v] + biases[v];
    };
    // A matrix's last strip may reach past the output, so its results are gathered first.
    float* to = inside == kColumns ? out : sums[row];
    UNROLLED for (Index v = 0; v < kColumns / kLanes; ++v) {
      Floats value = result(v);
      if constexpr (kColumns == kBlock) value = activate(gate, value) * result(v + kBlock / kLanes);
      else if (activation != Gate::none) value = activate(activation, value);
      if (accumulates && v * kLanes < inside) value += load(out + v * kLanes);
      store(to + v * kLanes, value);
    }
    if (to != out) __builtin_memcpy(out, to, inside * sizeof(float));
  }
}

template <class Weights>
struct Matmul {
  const Linear& op;
  const Index rows;
  std::byte* const packed;  // This holds the tiles of packed activations.
  float* const row_scales;
  const Index height = even_split(rows, Weights::kRows), depth = op.matrix->depth;
  const Index row_bytes = Weights::row_bytes(*op.matrix);
  // Each strip produces this many output columns.
  const Index columns = op.matrix->gate == Gate::none ? kStrip : kBlock;

  void pack(Index row, const float* x) const {
    const Index first = row / height * height, inputs = op.matrix->inputs;
    auto* spare =
        reinterpret_cast<float*>(workspace(Workspace::own, (inputs + depth) * sizeof(float)));
    if (op.norm.weight) normalize(spare, x, inputs, op.norm), x = spare;
    if (const std::int32_t* order = op.matrix->packing.order) {
      for (Index i = 0; i < depth; ++i) spare[inputs + i] = x[order[i]];
      x = spare + inputs;
    }
    row_scales[row] =
        Weights::pack(*op.matrix, packed + first * row_bytes, min(height, rows - first),
                      row - first, x);
  }

  void multiply_band(Index begin, Index end, Index strip, Strip next) const {
    Weights weights{Strip{*op.matrix, strip}};
    const void* next_panels = next.panels();
    prefetch(next.matrix.scales + next.index * kStrip, kStrip * sizeof(float));
    const Index passes = ceil_div(end - begin, height) * passes_for(height);
    Prefetcher ahead(&next_panels, 1, next.matrix.strip_bytes, passes * depth / kBlock);
    const Index width = op.matrix->width;
    for (Index first = begin; first < end; first += height) {
      const Index count = min(height, end - first);
      float* out = op.out + first * width + strip * columns;
      for (Index row = 0; row < count; ++row)
        prefetch(out + row * width, 1), prefetch(out + row * width + columns - 1, 1);
      alignas(64) float sums[Weights::kRows][kStrip];
      weights.multiply(packed + first * row_bytes, count, sums[0], ahead);
      columns == kStrip ? finish<kStrip>(op, strip, count, row_scales + first, sums, out)
                        : finish<kBlock>(op, strip, count, row_scales + first, sums, out);
    }
  }

  void run(Team& team) const {
    const Index tiles = ceil_div(rows, height), strips = op.matrix->strips;
    parallel_for(team, tiles, [&](Index tile) {
      for (Index row = tile * height; row < min((tile + 1) * height, rows); ++row)
        pack(row, op.x + row * op.matrix->inputs);
    });
    const Index most_rows = max(kMinBandRows, kBandBytes / row_bytes);
    const Index enough_bands = ceil_div(2 * team.size, strips);
    const Index band =
        height * even_split(tiles, min(most_rows / height, ceil_div(tiles, enough_bands)));
    const Matrix& upcoming = op.upcoming ? *op.upcoming : *op.matrix;
    parallel_for(team, ceil_div(rows, band) * strips, [&](Item item) {
      const Index begin = item.index / strips * band;
      multiply_band(begin, min(begin + band, rows), item.index % strips,
                    item.ends_range ? Strip{upcoming, upcoming.strips * item.owner / team.size}
                                    : Strip{*op.matrix, (item.index + 1) % strips});
    });
  }
};

inline void linear(const Linear& op, Index rows, Team& team) {
  const Index bytes = rows * packed_row_bytes(*op.matrix);
  std::byte* packed = workspace(Workspace::common, bytes + rows * sizeof(float));
  with_kind(*op.matrix, [&]<class Weights>() {
    Matmul<Weights>{op, rows, packed, reinterpret_cast<float*>(packed + bytes)}.run(team);
  });
}

// Multiplies one tile by a matrix's first strip repeatedly. With a small matrix, this measures a
// core's peak rate when it never waits for memory. Returns the number of arithmetic operations.
inline double saturate(const Matrix& matrix, Index rounds) {
  return with_kind(matrix, [&]<class Weights>() {
    std::byte* tile = workspace(Workspace::own, Weights::kRows * Weights::row_bytes(matrix));
    __builtin_memset(tile, 0, Weights::kRows * Weights::row_bytes(matrix));
    alignas(64) float sums[Weights::kRows * kStrip];
    Weights weights{Strip{matrix, 0}};
    Prefetcher nothing(nullptr, 0, 0, 1);
    for (Index round = 0; round < rounds; ++round)
      weights.multiply(tile, Weights::kRows, sums, nothing);
    return 2.0 * rounds * Weights::kRows * kStrip * matrix.depth;
  });
}

}  // namespace
}  // namespace headrace
