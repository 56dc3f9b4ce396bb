// Multiplies by integer weights with a quarter fewer multiplications, by Winograd's identity:
//
//     a * v + b * w = (a + w) * (b + v) - a * b - v * w
//
// The sum of a * b belongs to a row of activations, and that of v * w to a column of weights, so
// each is found once. What remains is one multiplication and two additions, where there were two
// multiplications. That pays on a core with adders that its multipliers leave idle, as Zen 5 has.
// It has enough of them for the left panel of each strip, so the right one is multiplied as usual.
//
// The sums are exact, and wrap around harmlessly, so the results are those of the plain kernel.
#pragma once

#include "dense.h"

namespace headrace {
namespace {

template <class T>
struct WinogradWeights : DenseWeights<T> {
  using Plain = DenseWeights<T>;
  // Fewer rows wait for memory rather than for the multipliers.
  static constexpr Index kMinRows = 8;

  // Each row's sum of a * b follows the tile's values, in a slot that keeps the next tile aligned.
  static Index row_bytes(const Matrix& matrix) { return Plain::row_bytes(matrix) + 32; }

  static float pack(const Matrix& matrix, void* tile, Index rows, Index row, const float* x) {
    const Index depth = matrix.depth;
    float scale = int16_scale(x, depth);
    // An activation plus a weight must fit int16. With int8 weights, kRowLength ensures that.
    if constexpr (sizeof(T) == 2) {
      const float least = largest_magnitude(x, depth) / kMaxInt16Weight;
      scale = least > scale ? least : scale;
    }
    auto* values = static_cast<std::int16_t*>(tile);
    __m256i products = {};
    for (Index block = 0; block < depth / kBlock; ++block) {
      const __m512i rounded = __m512i(load(x + block * kBlock) * (1 / scale) + kRounder);
      const __m256i pairs = _mm512_maskz_cvtepi32_epi16(-1, rounded);
      __builtin_memcpy(values + (block * rows + row) * kBlock, &pairs, sizeof pairs);
      products = _mm256_add_epi32(products, _mm256_madd_epi16(pairs, _mm256_srli_epi64(pairs, 32)));
    }
    // The odd lanes have been multiplied by zeros, so whole 64-bit lanes can be added.
    const __v4du lanes = __v4du(products);
    const std::uint32_t sum = lanes[0] + lanes[1] + lanes[2] + lanes[3];
    __builtin_memcpy(values + rows * depth + 2 * row, &sum, sizeof sum);
    return scale;
  }

  void multiply(const void* tile, Index rows, float* out, Prefetcher& ahead) {
    if (rows < kMinRows) return Plain::multiply(tile, rows, out, ahead);
    with_rows<kTileRows, kMinRows>(rows, [&]<Index Rows>() {
      const auto* x = static_cast<const std::int16_t*>(tile);
      has_column_sums ? multiply_pass<Rows, false>(x, out, ahead)
                      : multiply_pass<Rows, true>(x, out, ahead);
    });
    has_column_sums = true;
  }

  // The first pass over a strip also finds its columns' sums of v * w.
  template <Index Rows, bool kIsFirst>
  __attribute__((noinline)) void multiply_pass(const std::int16_t* x, float* out,
                                               Prefetcher& shared) {
    const Index depth = this->strip.matrix.depth;
    const T *left = static_cast<const T*>(this->panels), *right = left + depth * kBlock;
    Prefetcher ahead = shared;
    Ints sums[Rows][2] = {}, columns = {};
    for (const T* end = right; left < end; left += kBlockArea, right += kBlockArea) {
      ahead.advance();
      UNROLLED for (Index i = 0; i < kBlock; i += 4) {
        const Words v = load_columns(left, i), w = load_columns(left, i + 2);
        const Words right_v = load_columns(right, i), right_w = load_columns(right, i + 2);
        if constexpr (kIsFirst) columns = multiply_add(columns, v, w);
        UNROLLED for (Index row = 0; row < Rows; ++row) {
          Words a = load<std::uint32_t>(x + row * kBlock + i) + Words{};
          Words b = load<std::uint32_t>(x + row * kBlock + i + 2) + Words{};
          sums[row][1] = multiply_add(multiply_add(sums[row][1], a, right_v), b, right_w);
          asm volatile("vpaddw %2, %0, %0; vpaddw %3, %1, %1" : "+v"(a), "+v"(b) : "v"(w), "v"(v));
          sums[row][0] = multiply_add(sums[row][0], a, b);
        }
      }
      x += Rows * kBlock;
    }
    shared = ahead;
    if constexpr (kIsFirst) column_sums = Words(columns);
    UNROLLED for (Index row = 0; row < Rows; ++row) {
      const Words exact = Words(sums[row][0]) - column_sums - load<std::uint32_t>(x + 2 * row);
      store(out + row * kStrip, as_floats(Ints(exact)));
      store(out + row * kStrip + kBlock, as_floats(sums[row][1]));
    }
  }

  Words column_sums = {};
  bool has_column_sums = false;
};

}  // namespace
}  // namespace headrace
