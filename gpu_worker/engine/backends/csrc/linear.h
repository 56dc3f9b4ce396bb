// Matmuls over packed weights, fused with the norm before them and the gate or addition after them.
#pragma once

#include "bytes.h"
#include "grouped.h"
#include "norm.h"
#include "tile.h"
#include "unpack.h"

namespace headrace {
namespace {

// A band is as many activation rows as stay in the L2 cache while the weights stream past. CPUs
// with AVX-512 have an L2 cache that is at least twice as large.
constexpr Index kBandBytes = (kLanes == 16 ? 256 : 128) << 10, kMinBandRows = 96;

// A kind of weights says how a tile of activations is packed, and multiplies one by a strip.
// `pack` returns the row's scale, and `multiply` fills `out`, which is [row][kStrip]. The other
// kinds are GroupedWeights and ByteWeights.
template <class T>
struct DenseWeights {
  static constexpr Index kRows = kMostRows<T>;

  static Index row_bytes(const Matrix& matrix) { return matrix.depth * sizeof(Operand<T>); }

  static float pack(void* tile, Index rows, Index row, const float* x, Index depth) {
    const float scale = std::is_integral_v<T> ? int16_scale(x, depth) : 1;
    pack_row(static_cast<Operand<T>*>(tile), rows, row, x, depth, 1 / scale);
    return scale;
  }

  const Strip strip;
  const void* const panels = widened<T>(strip);

  void multiply(const void* tile, Index rows, float* out, Prefetcher& ahead) const {
    const Index depth = strip.matrix.depth;
    multiply_tile<T>({.rows = rows, .slices = depth / kBlock,
                      .x = static_cast<const Operand<T>*>(tile), .x_step = rows * kBlock,
                      .base = &panels, .offset_step = kBlockArea, .to_right_block = depth * kBlock,
                      .out = out, .out_step = kStrip, .to_right_out = kBlock},
                     ahead);
  }
};

// Calls body.operator()<Weights>() with the kind of weights that a matrix has.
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
      if (values == ValueType::int8) return body.template operator()<GroupedWeights<8>>();
      return body.template operator()<DenseWeights<std::int16_t>>();
    case Format::w8a8:
      if constexpr (kHasVnni) return body.template operator()<ByteWeights>();
      __builtin_trap();  // Program::run refuses this format.
    default:
      return body.template operator()<DenseWeights<std::int8_t>>();
  }
}

inline Index packed_row_bytes(const Matrix& matrix) {
  return with_kind(matrix, [&]<class Weights>() { return Weights::row_bytes(matrix); });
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
        Weights::pack(packed + first * row_bytes, min(height, rows - first), row - first, x, depth);
  }

  void multiply_band(Index begin, Index end, Index strip, Strip next) const {
    const Weights weights{{*op.matrix, strip}};
    const void* next_panels = next.panels();
    const Index passes = ceil_div(end - begin, height) * passes_for(height);
    Prefetcher ahead(&next_panels, 1, next.matrix.strip_bytes, passes * depth / kBlock);
    for (Index first = begin; first < end; first += height) {
      const Index count = min(height, end - first);
      for (Index row = first; row < first + count; ++row)
        prefetch(op.out + row * op.matrix->width + strip * columns, columns * sizeof(float));
      alignas(64) float sums[Weights::kRows][kStrip];
      weights.multiply(packed + first * row_bytes, count, sums[0], ahead);
      finish(first, count, strip, sums);
    }
  }

  // Applies the scales, biases and gate to a tile's sums, and stores or adds them to the output.
  ALWAYS_INLINE void finish(Index first, Index count, Index strip, float (*sums)[kStrip]) const {
    const Matrix matrix = *op.matrix;
    const bool accumulates = op.accumulates, is_scaled = matrix.format >= Format::int16;
    const auto result = [&](Index row, Index column) {
      const Floats sum = load(sums[row] + column);
      if (!is_scaled) return sum;
      return sum * row_scales[first + row] * load(matrix.scales + strip * kStrip + column);
    };
    const Index inside = min(columns, matrix.width - strip * columns);
    for (Index column = 0; column < inside; column += kLanes) {
      float* out = op.out + first * matrix.width + strip * columns + column;
      for (Index row = 0; row < count; ++row, out += matrix.width) {
        Floats value = result(row, column);
        if (matrix.biases) value += load(matrix.biases + strip * kStrip + column);
        if (matrix.gate != Gate::none)
          value = activate(matrix.gate, value) * result(row, kBlock + column);
        if (accumulates) value += load(out);
        if (column + kLanes <= inside) {
          store(out, value);
        } else {
          store(sums[row], value);
          __builtin_memcpy(out, sums[row], (inside - column) * sizeof(float));
        }
      }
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
    const Weights weights{{matrix, 0}};
    Prefetcher nothing(nullptr, 0, 0, 1);
    for (Index round = 0; round < rounds; ++round)
      weights.multiply(tile, Weights::kRows, sums, nothing);
    return 2.0 * rounds * Weights::kRows * kStrip * matrix.depth;
  });
}

}  // namespace
}  // namespace headrace
