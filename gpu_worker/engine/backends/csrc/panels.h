// Rearranges a dense weight matrix into the panels that the kernels read, in one pass.
#pragma once

#include "tile.h"

namespace headrace {
namespace {

ALWAYS_INLINE float as_float(float value) { return value; }

ALWAYS_INLINE float as_float(bfloat16 value) {
  const std::uint32_t bits = std::uint32_t(value) << 16;
  return load<float>(&bits);
}

// Fills the panel that starts at `first_column`, from `columns` rows of weights.
template <class T, class Source>
void fill_panel(const Matrix& matrix, const Source* weights, Index first_column, Index columns) {
  const Index depth = matrix.depth;
  T* blocks = static_cast<T*>(const_cast<void*>(matrix.panels)) + first_column * depth;
  for (Index first = 0; first < depth; first += kBlock, blocks += kBlockArea) {
    for (Index column = 0; column < columns; ++column) {
      const Source* from = weights + column * depth + first;
      // A scale is a power of two, so dividing by it is exact.
      const float multiplier = 1 / matrix.scales[first_column + column];
      T values[kBlock];
      for (Index i = 0; i < kBlock; ++i) narrow(values + i, as_float(from[i]) * multiplier);
      UNROLLED for (Index i = 0; i < kBlock; i += kInterleave<T>)
        __builtin_memcpy(blocks + block_offset<T>(i, column), values + i, sizeof(float));
    }
  }
}

inline void fill_panels(const Matrix& matrix, Format format, const void* weights,
                        Index first_column, Index end_column, Team& team) {
  const auto fill_from = [&]<class Source>(const Source* source) {
    const auto fill = matrix.format == Format::float32    ? fill_panel<float, Source>
                      : matrix.format == Format::bfloat16 ? fill_panel<bfloat16, Source>
                                                          : fill_panel<std::int16_t, Source>;
    parallel_for(team, ceil_div(end_column - first_column, kBlock), [&](Index panel) {
      const Index first = first_column + panel * kBlock;
      fill(matrix, source + panel * kBlock * matrix.depth, first, min(kBlock, end_column - first));
    });
  };
  format == Format::float32 ? fill_from(static_cast<const float*>(weights))
                            : fill_from(static_cast<const bfloat16*>(weights));
}

}  // namespace
}  // namespace headrace
