// Multiplies by 4-bit or 8-bit weights that have a scale and a zero point for each group of depths.
//
// The weights are unpacked to int16 in registers, and so are read from memory only as they are
// stored. A group's sum is an exact integer, which is scaled and then added to a float total.
#pragma once

#include "tile.h"
#include "unpack.h"

namespace headrace {
namespace {

template <int kBits>
struct GroupedWeights {
  static constexpr Index kRows = kTileRows;
  // A word holds one column's values at kPerWord depths. Shifting and masking it gives a pair of
  // int16: one value from its low half, and the value at the same place in its high half.
  static constexpr Index kPerWord = 32 / kBits, kPairs = kPerWord / 2;
  static constexpr std::uint32_t kMask = ((1 << kBits) - 1) * 0x10001;
  static constexpr std::uint32_t kSigns = kBits == 4 ? 0x88888888 : 0x80808080;

  static Index row_bytes(const Matrix& matrix) { return matrix.depth * sizeof(std::int16_t); }

  // The activations are put in the order in which the weights come out of their words.
  static float pack(void* tile, Index rows, Index row, const float* x, Index depth) {
    const float scale = int16_scale(x, depth);
    for (Index first = 0; first < depth; first += kBlock) {
      alignas(64) float paired[kBlock];
      UNROLLED for (Index i = 0; i < kBlock; ++i)
        paired[i] = x[first + i / kPerWord * kPerWord + i % 2 * kPairs + i % kPerWord / 2];
      pack_row(static_cast<std::int16_t*>(tile) + first * rows, rows, row, paired, kBlock, 1 / scale);
    }
    return scale;
  }

  const Strip strip;

  void multiply(const void* tile, Index rows, float* out, Prefetcher& ahead) const {
    __builtin_memset(out, 0, rows * kStrip * sizeof(float));
    with_rows(rows, [&]<Index Rows>() {
      for (Index first = 0; first < kStrip; first += vectors_for(Rows) * kLanes)
        multiply_pass<Rows>(static_cast<const std::int16_t*>(tile), first, out + first, ahead);
    });
  }

  template <Index Rows>
  __attribute__((noinline)) void multiply_pass(const std::int16_t* x, Index first, float* out,
                                               Prefetcher& shared) const {
    constexpr Index kVectors = vectors_for(Rows);
    const Packing packing = strip.matrix.packing;
    const Index depth = strip.matrix.depth, groups = ceil_div(depth, packing.group_size);
    // Returns where a vector's columns lie from the first one's, if a panel has `length` rows.
    const auto offset = [](Index v, Index length) {
      return v * kLanes / kBlock * length * kBlock + v * kLanes % kBlock;
    };
    const Index panel = 2 * strip.index + first / kBlock, words_deep = depth / kPerWord;
    const auto* words = static_cast<const std::uint32_t*>(strip.matrix.panels) +
                        panel * words_deep * kBlock + first % kBlock;
    Prefetcher ahead = shared;
    for (Index group = 0; group < groups; ++group) {
      const Index at = (panel * groups + group) * kBlock + first % kBlock;
      Shorts zeros[kVectors];
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        const Ints zero = packing.zeros ? load_as_ints(packing.zeros + at + offset(v, groups)) : Ints{};
        const Words unsigned_zero = Words(zero + (1 << (kBits - 1))) & 0xffff;
        zeros[v] = Shorts(unsigned_zero | unsigned_zero << 16);
      }
      Ints sums[Rows][kVectors] = {};
      Index left = min(packing.group_size, depth - group * packing.group_size);
      do {
        ahead.advance();
        UNROLLED for (Index pair = 0; pair < kBlock / 2; ++pair) {
          Words columns[kVectors];
          UNROLLED for (Index v = 0; v < kVectors; ++v) {
            const Words word = load<Words>(words + pair / kPairs * kBlock + offset(v, words_deep));
            const Words values = ((word >> pair % kPairs * kBits) ^ kSigns) & kMask;
            columns[v] = Words(Shorts(values) - zeros[v]);
          }
          UNROLLED for (Index row = 0; row < Rows; ++row)
            UNROLLED for (Index v = 0; v < kVectors; ++v)
              sums[row][v] = multiply_add(sums[row][v], x + row * kBlock + 2 * pair, columns[v]);
        }
        x += Rows * kBlock, words += kBlock / kPerWord * kBlock;
      } while (left -= kBlock);
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        const Floats scale = load_scales(packing, at + offset(v, groups));
        UNROLLED for (Index row = 0; row < Rows; ++row)
          add_scaled(out + row * kStrip + v * kLanes, sums[row][v], scale);
      }
    }
    shared = ahead;
  }
};

}  // namespace
}  // namespace headrace
