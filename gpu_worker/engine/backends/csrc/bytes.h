// Multiplies 8-bit weights by activations that are rounded to 8 bits, with VNNI's or AMX's byte
// instructions, which do twice the work of the 16-bit ones.
//
// A few features of a token can be hundreds of times larger than the rest. So each group of
// activations gets a scale of its own, and an outlier coarsens only its neighbours.
#pragma once

#include "tile.h"

namespace headrace {
namespace {

// The instructions take one unsigned operand, so each weight is stored plus 128. A panel's layout
// is [depth / 4][column][4]. A tile of activations is [group][row][kGroup], and then their Scales.
struct ByteWeights {
  static constexpr Index kGroup = 64;  // Groups of 128 are a little faster, but less accurate.
#ifdef __AMX_INT8__
  static constexpr Index kRows = 2 * kAmxRows;
#else
  static constexpr Index kRows = kTileRows;
#endif

  struct Scale {
    float scale;
    std::int32_t bias;  // A group's sum starts from this value, which cancels the weights' 128.
  };

  static Index row_bytes(const Matrix& matrix) {
    return 64 * ceil_div(ceil_div(matrix.depth, kGroup) * (kGroup + sizeof(Scale)), 64);
  }

  static float pack(const Matrix& matrix, void* tile, Index rows, Index row, const float* x) {
    const Index depth = matrix.depth;
    const Index groups = ceil_div(depth, kGroup);
    auto* values = static_cast<std::int8_t*>(tile);
    auto* scales = reinterpret_cast<Scale*>(values + groups * rows * kGroup);
    const auto size_of = [&](Index group) { return min(kGroup, depth - group * kGroup); };
    // All scales are found before any is used, so that the groups' reductions overlap.
    for (Index group = 0; group < groups; ++group) {
      const float peak = largest_magnitude(x + group * kGroup, size_of(group));
      scales[group * rows + row].scale = peak / 127;
    }
    for (Index group = 0; group < groups; ++group) {
      const Index at = group * rows + row;
      const float multiplier = 1 / scales[at].scale;
      Ints sums = {};
      for (Index i = 0; i < size_of(group); i += kLanes) {
        const Ints rounded = Ints(load(x + group * kGroup + i) * multiplier + kRounder);
        store_low_bytes(values + at * kGroup + i, rounded);
        sums += rounded << 24 >> 24;
      }
      scales[at].bias = -128 * reduce(sums, [](Ints a, Ints b) { return a + b; });
    }
    return 1;
  }

  const Strip strip;

  void multiply(const void* tile, Index rows, float* out, Prefetcher& ahead) const {
    const auto* x = static_cast<const std::int8_t*>(tile);
    const Index groups = ceil_div(strip.matrix.depth, kGroup);
    const auto* scales = reinterpret_cast<const Scale*>(x + groups * rows * kGroup);
    __builtin_memset(out, 0, rows * kStrip * sizeof(float));
#ifdef __AMX_INT8__
    // Both ways give the same integers, so the choice changes no result.
    if (rows > kAmxRows / 2 && strip.matrix.depth % kGroup == 0)
      return multiply_on_amx(x, scales, rows, out, ahead);
#endif
    for (Index row = 0; row < rows; row += kTileRows) {
      with_rows(min(kTileRows, rows - row), [&]<Index Rows>() {
        for (Index first = 0; first < kStrip; first += vectors_for(Rows) * kLanes)
          multiply_pass<Rows>(x + row * kGroup, scales + row, rows, first,
                              out + row * kStrip + first, ahead);
      });
    }
  }

  template <Index Rows>
  __attribute__((noinline)) void multiply_pass(const std::int8_t* x, const Scale* scales,
                                               Index tile_rows, Index first, float* out,
                                               Prefetcher& shared) const {
    constexpr Index kVectors = vectors_for(Rows);
    const Index depth = strip.matrix.depth, panel_bytes = depth * kBlock;
    const auto* weights = static_cast<const std::uint8_t*>(strip.panels()) +
                          first / kBlock * panel_bytes + first % kBlock * 4;
    Prefetcher ahead = shared;
    for (Index left = depth; left > 0; left -= kGroup) {
      Ints sums[Rows][kVectors];
      UNROLLED for (Index row = 0; row < Rows; ++row)
        UNROLLED for (Index v = 0; v < kVectors; ++v) sums[row][v] = scales[row].bias + Ints{};
      const std::int8_t *slice = x, *end = x + min(left, kGroup);
      do {
        ahead.advance();
        UNROLLED for (Index i = 0; i < kBlock; i += 4) {
          Words columns[kVectors];
          UNROLLED for (Index v = 0; v < kVectors; ++v)
            columns[v] = load<Words>(weights + v * kLanes / kBlock * panel_bytes +
                                     i * kBlock + v * kLanes % kBlock * 4);
          UNROLLED for (Index row = 0; row < Rows; ++row)
            UNROLLED for (Index v = 0; v < kVectors; ++v)
              sums[row][v] = multiply_add(sums[row][v], slice + row * kGroup + i, columns[v]);
        }
        weights += kBlockArea;
      } while ((slice += kBlock) < end);
      UNROLLED for (Index row = 0; row < Rows; ++row) {
        const Floats scale = broadcast(scales[row].scale);
        UNROLLED for (Index v = 0; v < kVectors; ++v)
          add_scaled<Rows>(out + row * kStrip + v * kLanes, sums[row][v], scale);
      }
      x += tile_rows * kGroup, scales += tile_rows;
    }
    shared = ahead;
  }

#ifdef __AMX_INT8__
  void multiply_on_amx(const std::int8_t* x, const Scale* scales, Index rows, float* out,
                       Prefetcher& ahead) const {
    const Index depth = strip.matrix.depth;
    const auto* weights = static_cast<const std::uint8_t*>(strip.panels());
    static_assert(kGroup == kAmxBytes, "one instruction takes a whole group");
    AmxSums::configure(rows, kGroup);
    for (Index left = depth; left > 0; left -= kGroup, weights += kGroup * kBlock) {
      for (Index slice = 0; slice < kGroup / kBlock; ++slice) ahead.advance();
      AmxSums sums(rows);
      sums.multiply_add(x, kGroup, weights, weights + depth * kBlock);
      alignas(64) Ints stored[kRows][2];
      sums.store(&stored[0][0], &stored[0][1], sizeof stored[0]);
      for (Index row = 0; row < rows; ++row)
        UNROLLED for (Index v = 0; v < 2; ++v)
          add_scaled<kRows>(out + row * kStrip + v * kLanes, stored[row][v] + scales[row].bias,
                            broadcast(scales[row].scale));
      x += rows * kGroup, scales += rows;
    }
  }
#endif
};

}  // namespace
}  // namespace headrace
