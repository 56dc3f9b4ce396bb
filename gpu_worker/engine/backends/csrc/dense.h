// Multiplies by weights that are stored as the microkernel's blocks, or are widened to them.
#pragma once

#include "tile.h"
#include "unpack.h"

namespace headrace {
namespace {

template <class T>
struct DenseWeights {
  static constexpr Index kRows = kMostRows<T>;

  static Index row_bytes(const Matrix& matrix) { return matrix.depth * sizeof(Operand<T>); }

  static float pack(const Matrix& matrix, void* tile, Index rows, Index row, const float* x) {
    const Index depth = matrix.depth;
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

}  // namespace
}  // namespace headrace
