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

template <class T, class Source>
void fill_panel(const Matrix& matrix, const Source* weights, Index columns, Index panel) {
  const Index depth = matrix.depth;
  T* blocks = static_cast<T*>(const_cast<void*>(matrix.panels)) + panel * depth * kBlock;
  for (Index first = 0; first < depth; first += kBlock, blocks += kBlockArea) {
    for (Index column = 0; column < min(kBlock, columns - panel * kBlock); ++column) {
      const Source* from = weights + (panel * kBlock + column) * depth + first;
      // A scale is a power of two, so dividing by it is exact.
      const float multiplier = 1 / matrix.scales[panel * kBlock + column];
      T values[kBlock];
      for (Index i = 0; i < kBlock; ++i) narrow(values + i, as_float(from[i]) * multiplier);
      UNROLLED for (Index i = 0; i < kBlock; i += kInterleave<T>)
        __builtin_memcpy(blocks + block_offset<T>(i, column), values + i, sizeof(float));
    }
  }
}

template <class Source>
void fill_panels_from(const Matrix& matrix, const Source* weights, Index columns, Team& team) {
  const auto fill = matrix.format == Format::float32    ? fill_panel<float, Source>
                    : matrix.format == Format::bfloat16 ? fill_panel<bfloat16, Source>
                                                        : fill_panel<std::int16_t, Source>;
  parallel_for(team, ceil_div(columns, kBlock),
               [&](Index panel) { fill(matrix, weights, columns, panel); });
}

inline void fill_panels(const Matrix& matrix, Format format, const void* weights, Index columns,
                        Team& team) {
  format == Format::float32
      ? fill_panels_from(matrix, static_cast<const float*>(weights), columns, team)
      : fill_panels_from(matrix, static_cast<const bfloat16*>(weights), columns, team);
}

}  // namespace
}  // namespace headrace
