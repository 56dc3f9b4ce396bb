// Matmuls over packed weights, fused with the norm before them and the gate or addition after them.
#pragma once

#include "norm.h"
#include "tile.h"
#include "unpack.h"

namespace headrace {
namespace {

// A band is as many activation rows as stay in the L2 cache while the weights stream past. CPUs
// with AVX-512 have an L2 cache that is at least twice as large.
constexpr Index kBandBytes = (kLanes == 16 ? 256 : 128) << 10, kMinBandRows = 96;
// Up to this many rows, each thread packs its own copy of the input, which is faster than dividing
// the packing and waiting at further barriers.
constexpr Index kFewRows = 4;

struct Strip {
  const Matrix& matrix;
  Index index;

  const void* panels() const {
    return static_cast<const char*>(matrix.panels) + index * matrix.strip_bytes;
  }
};

// Packing a row needs space for its normalised values, and for those in the matrix's order.
inline Index spare_bytes(const Matrix& matrix) {
  return (matrix.inputs + matrix.depth) * sizeof(float);
}

template <class T>
struct Matmul {
  const Linear& op;
  const Index rows, height = even_split(rows, kMostRows<T>), depth = op.matrix->depth;
  // Each strip produces this many output columns.
  const Index columns = op.matrix->gate == Gate::none ? kStrip : kBlock;
  Operand<T>* packed = nullptr;  // The packed input has the layout [tile][block][row][16].
  float* row_scales = nullptr;

  Index packed_bytes() const { return rows * (depth * sizeof(Operand<T>) + sizeof(float)); }

  void place(std::byte* memory) {
    packed = reinterpret_cast<Operand<T>*>(memory);
    row_scales = reinterpret_cast<float*>(packed + rows * depth);
  }

  void pack(Index row, const float* x, float* spare_row) const {
    const Index first = row / height * height, inputs = op.matrix->inputs;
    if (op.norm.weight) normalize(spare_row, x, inputs, op.norm), x = spare_row;
    if (const std::int32_t* order = op.matrix->packing.order) {
      for (Index i = 0; i < depth; ++i) spare_row[inputs + i] = x[order[i]];
      x = spare_row + inputs;
    }
    float scale = 1;
    if constexpr (std::is_integral_v<T>)
      scale = __builtin_sqrtf(sum_of_squares(x, depth) + 1e-30f) / kRowLength;
    pack_row(packed + first * depth, min(height, rows - first), row - first, x, depth, 1 / scale);
    row_scales[row] = scale;
  }

  void pack_tile(Index first, float* spare_row) const {
    for (Index row = first; row < min(first + height, rows); ++row)
      pack(row, op.x + row * op.matrix->inputs, spare_row);
  }

  void multiply_band(Index begin, Index end, Index strip, Strip next) const {
    const void *panels = Strip{*op.matrix, strip}.panels(), *next_panels = next.panels();
    if constexpr (sizeof(T) > 1)
      if (op.matrix->packing.value_type != ValueType::none)
        panels = unpack_strip<T>(*op.matrix, strip);
    const Index passes = ceil_div(end - begin, height) * passes_for(height);
    Prefetcher ahead(&next_panels, 1, next.matrix.strip_bytes, passes * depth / kBlock);
    for (Index first = begin; first < end; first += height) {
      const Index count = min(height, end - first);
      for (Index row = first; row < first + count; ++row)
        prefetch(op.out + row * op.matrix->width + strip * columns, columns * sizeof(float));
      alignas(64) float sums[kMostRows<T>][kStrip];
      multiply<T>({.rows = count, .slices = depth / kBlock,
                   .x = packed + first * depth, .x_step = count * kBlock,
                   .base = &panels, .offset_step = kBlockArea, .to_right_block = depth * kBlock,
                   .out = sums[0], .out_step = kStrip, .to_right_out = kBlock},
                  ahead);
      finish(first, count, strip, sums);
    }
  }

  // Applies the scales, biases and gate to a tile's sums, and stores or adds them to the output.
  ALWAYS_INLINE void finish(Index first, Index count, Index strip, float (*sums)[kStrip]) const {
    const Matrix matrix = *op.matrix;
    const bool accumulates = op.accumulates;
    const auto result = [&](Index row, Index column) {
      const Floats sum = load(sums[row] + column);
      if constexpr (!std::is_integral_v<T>) return sum;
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

  void run(Team& team) {
    const Index tiles = ceil_div(rows, height), strips = op.matrix->strips;
    const Index most_rows = max(kMinBandRows, kBandBytes / (depth * sizeof(Operand<T>)));
    const Index enough_bands = ceil_div(2 * team.size, strips);
    const Index band =
        height * even_split(tiles, min(most_rows / height, ceil_div(tiles, enough_bands)));
    const Index items = ceil_div(rows, band) * strips;

    const Index row_bytes = spare_bytes(*op.matrix);
    std::byte* own = workspace(Workspace::own, row_bytes + (rows <= kFewRows ? packed_bytes() : 0));
    float* spare_row = reinterpret_cast<float*>(own);
    if (rows <= kFewRows) {
      barrier(team);
      place(own + row_bytes);
      pack_tile(0, spare_row);
    } else {
      place(barrier_with_buffer(team, packed_bytes()));
      parallel_for(team, tiles, [&](Index tile) { pack_tile(tile * height, spare_row); });
      barrier(team);
    }
    const Matrix& upcoming = op.upcoming ? *op.upcoming : *op.matrix;
    const Strip afterwards{upcoming, first_item(team, team.thread, upcoming.strips)};
    parallel_for(team, items, [&](Index item) {
      const Index begin = item / strips * band;
      const bool has_next = item + 1 != first_item(team, team.thread + 1, items);
      multiply_band(begin, min(begin + band, rows), item % strips,
                    has_next ? Strip{*op.matrix, (item + 1) % strips} : afterwards);
    });
  }
};

inline void linear(const Linear& op, Index rows, Team& team) {
  with_type(op.matrix->format, [&]<class T>() { Matmul<T>{op, rows}.run(team); });
}

// Multiplies one small tile repeatedly, to measure a core's peak rate when it never waits for
// memory. Returns the number of arithmetic operations done.
inline double saturate(Format format, Index slices) {
  return with_type(format, [&]<class T>() {
    alignas(64) Operand<T> x[kMostRows<T> * kBlock] = {};
    alignas(64) T blocks[2 * kBlockArea] = {};
    alignas(64) float sums[kMostRows<T> * kStrip];
    const void* base = blocks;
    Prefetcher nothing(&base, 0, 0, 1);
    Tile<T> tile{.rows = kMostRows<T>, .slices = slices, .x = x, .x_step = 0,
                 .base = &base, .to_right_block = kBlockArea,
                 .out = sums, .out_step = kStrip, .to_right_out = kBlock};
    // The empty asm statement stops the compiler from specialising the loop for this constant tile.
    asm volatile("" : "+m"(tile));
    multiply(tile, nothing);
    return 2.0 * slices * kMostRows<T> * kStrip * kBlock;
  });
}

}  // namespace
}  // namespace headrace
