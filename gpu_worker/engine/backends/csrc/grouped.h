// Multiplies by 4-bit or 8-bit weights that have a scale and a zero point for each group of depths.
//
// The weights are unpacked to int16 in registers, and so are read from memory only as they are
// stored. A group's sum is an exact integer, which is scaled and then added to a float total.
#pragma once

#include "tile.h"
#include "unpack.h"

namespace headrace {
namespace {

// Replaces each 16-bit index of an fp4 level by that level plus 12, which makes it unsigned.
ALWAYS_INLINE Words fp4_levels(Words indices) {
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  // The indices' high bytes are 0, and stay so because the first level is.
  constexpr Bytes kLevels = {0, 4, 6, 8, 9, 10, 11, 12, 12, 13, 14, 15, 16, 18, 20, 24};
#if defined(__AVX512F__)
  const __m512i table = _mm512_maskz_broadcast_i32x4(0xffff, __m128i(kLevels));
  return Words(_mm512_shuffle_epi8(table, __m512i(indices)));
#elif defined(__AVX2__)
  const __m256i table = _mm256_broadcastsi128_si256(__m128i(kLevels));
  return Words(_mm256_shuffle_epi8(table, __m256i(indices)));
#else
  return Words(__builtin_shuffle(kLevels, Bytes(indices)));
#endif
}

template <int kBits, bool kIsFp4 = false>
struct GroupedWeights {
  static constexpr Index kRows = kTileRows;
  // A word holds one column's values at kPerWord depths. Shifting and masking it gives a pair of
  // int16: one value from its low half, and the value at the same place in its high half.
  static constexpr Index kPerWord = 32 / kBits, kPairs = kPerWord / 2;
  static constexpr std::uint32_t kMask = ((1 << kBits) - 1) * 0x10001;
  using Halves = std::uint16_t __attribute__((vector_size(4 * kLanes)));

  // A tile's activations are followed by their sums over each group, as [group][row].
  static Index row_bytes(const Matrix& matrix) {
    return matrix.depth * sizeof(std::int16_t) + 32 * ceil_div(groups_of(matrix), 8);
  }

  // The activations are put in the order in which the weights come out of their words.
  static float pack(const Matrix& matrix, void* tile, Index rows, Index row, const float* x) {
    const Index depth = matrix.depth, group_size = matrix.packing.group_size;
    const float scale = int16_scale(x, depth);
    auto* values = static_cast<std::int16_t*>(tile);
    for (Index group = 0, first = 0; first < depth; ++group) {
      Ints sums = {};
      for (const Index end = min(first + group_size, depth); first < end; first += kBlock) {
        alignas(64) float paired[kBlock];
        UNROLLED for (Index i = 0; i < kBlock; ++i)
          paired[i] = x[first + i / kPerWord * kPerWord + i % 2 * kPairs + i % kPerWord / 2];
        UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes) {
          const Ints rounded = Ints(load(paired + lane) * (1 / scale) + kRounder);
          store_low_halves(values + first * rows + row * kBlock + lane, rounded);
          sums += rounded << 16 >> 16;
        }
      }
      const std::int32_t sum = reduce(sums, [](Ints a, Ints b) { return a + b; });
      __builtin_memcpy(values + rows * depth + 2 * (group * rows + row), &sum, sizeof sum);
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

  // The next strip's scales and zero points are prefetched a group at a time, because a burst of
  // them would stall the stream of weights.
  static ALWAYS_INLINE void prefetch_scales(const Packing& packing, Index at) {
    const char* scales = static_cast<const char*>(packing.scales);
    packing.scale_type == ScaleType::float32 ? prefetch(scales + 4 * at, 4 * kStrip)
                                             : prefetch(scales + 2 * at, 2 * kStrip);
    if (packing.zeros) prefetch(packing.zeros + at, kStrip);
  }

  template <Index Rows>
  __attribute__((noinline)) void multiply_pass(const std::int16_t* x, Index first, float* out,
                                               Prefetcher& shared) const {
    constexpr Index kVectors = vectors_for(Rows);
    const Packing packing = strip.matrix.packing;
    const Index depth = strip.matrix.depth, groups = groups_of(strip.matrix);
    // Returns where a vector's columns lie from the first one's, if a panel has `length` rows.
    const auto offset = [](Index v, Index length) {
      return v * kLanes / kBlock * length * kBlock + v * kLanes % kBlock;
    };
    const Index panel = 2 * strip.index + first / kBlock, words_deep = depth / kPerWord;
    const auto* words = static_cast<const std::uint32_t*>(strip.matrix.panels) +
                        panel * words_deep * kBlock + first % kBlock;
    const std::int16_t* group_sums = x + Rows * depth;
    Prefetcher ahead = shared;
    for (Index group = 0; group < groups; ++group, group_sums += 2 * Rows) {
      const Index at = (panel * groups + group) * kBlock + first % kBlock;
      // The values are multiplied as if unsigned. Each sum starts by cancelling that offset and the
      // zero point. With one row, there are too few sums to hide their latency, so each has two.
      constexpr Index kChains = Rows == 1 ? 2 : 1;
      Ints sums[kChains][Rows][kVectors] = {};
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        Ints zero = (kIsFp4 ? 12 : 1 << (kBits - 1)) + Ints{};
        if (packing.zeros) zero += load_as_ints(packing.zeros + at + offset(v, groups));
        UNROLLED for (Index row = 0; row < Rows; ++row)
          sums[0][row][v] = Ints(Words(-zero) * load<std::uint32_t>(group_sums + 2 * row));
      }
      prefetch_scales(packing, ((strip.index + 1) * groups + group) * kStrip);
      Index left = min(packing.group_size, depth - group * packing.group_size);
      do {
        ahead.advance();
        Words loaded[kVectors], columns[kVectors];
        UNROLLED for (Index pair = 0; pair < kBlock / 2; ++pair) {
          const Index shift = pair % kPairs * kBits;
          UNROLLED for (Index v = 0; v < kVectors; ++v) {
            const std::uint32_t* from = words + pair / kPairs * kBlock + offset(v, words_deep);
            if (shift == 0) loaded[v] = in_register(load<Words>(from));
            const Words word = loaded[v];
            columns[v] = shift == 16 - kBits ? Words(Halves(word) >> shift) : word >> shift & kMask;
            if constexpr (kIsFp4) columns[v] = fp4_levels(columns[v]);
          }
          UNROLLED for (Index row = 0; row < Rows; ++row) {
            Ints* own = sums[pair % kChains][row];
            UNROLLED for (Index v = 0; v < kVectors; ++v)
              own[v] = multiply_add(own[v], x + row * kBlock + 2 * pair, columns[v]);
          }
        }
        x += Rows * kBlock, words += kBlock / kPerWord * kBlock;
      } while (left -= kBlock);
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        const Floats scale = load_scales(packing, at + offset(v, groups));
        if constexpr (kChains == 2) sums[0][0][v] += sums[1][0][v];
        UNROLLED for (Index row = 0; row < Rows; ++row)
          add_scaled<Rows>(out + row * kStrip + v * kLanes, sums[0][row][v], scale);
      }
    }
    shared = ahead;
  }
};

}  // namespace
}  // namespace headrace
