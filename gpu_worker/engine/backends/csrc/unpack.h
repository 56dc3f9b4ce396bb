// Widens one strip of a quantised matrix to the blocks that the matmul microkernel reads. This is
// for FP8 weights, and for float32 arithmetic. grouped.h has a faster way for other weights.
//
// The matrix stays packed in memory. Only the strip in hand is widened, into a buffer that the
// thread reuses, so the wide values seldom leave the core's cache.
#pragma once

#include "tile.h"

namespace headrace {
namespace {

// Converts floats that have a sign bit above `kBits` bits of exponent and fraction, and no NaNs.
template <int kBits, int kFractionBits>
ALWAYS_INLINE Floats from_small_floats(Words bits) {
  constexpr int kBias = (1 << (kBits - kFractionBits - 1)) - 1;
  constexpr float kSmallest = 1.f / (1 << (kBias - 1 + kFractionBits));
  const Words magnitude = bits & ((1 << kBits) - 1);
  const Floats normal = Floats((magnitude << (23 - kFractionBits)) + ((127 - kBias) << 23));
  const Floats subnormal = as_floats(Ints(magnitude)) * kSmallest;
  return Floats(Words(magnitude >> kFractionBits ? normal : subnormal) | (bits >> kBits << 31));
}

ALWAYS_INLINE Floats load_scales(const Packing& packing, Index at) {
  if (packing.scale_type == ScaleType::float32)
    return load(static_cast<const float*>(packing.scales) + at);
  const Words bits = Words(load_as_ints(static_cast<const std::uint16_t*>(packing.scales) + at));
  return packing.scale_type == ScaleType::bfloat16 ? Floats(bits << 16)
                                                   : from_small_floats<15, 10>(bits);
}

// Returns the value at `index` in each lane's word.
template <ValueType kType>
ALWAYS_INLINE Floats extract(Words words, int index) {
  constexpr int kBits = bits_of(kType);
  if constexpr (kType == ValueType::fp8) return from_small_floats<7, 3>(words >> 8 * index);
  const Ints value = Ints(words >> kBits * index & ((1 << kBits) - 1)) - (1 << (kBits - 1));
  if constexpr (kType != ValueType::fp4) return as_floats(value);
  // The sizes of the levels are 0, 1, 2, 3, 4, 6, 8 and 12.
  const Floats n = as_floats(value < 0 ? ~value : value);
  const Floats size = n + max(n - 4, Floats{}) + 2 * max(n - 6, Floats{});
  return value < 0 ? -size : size;
}

// Stores the columns' values at two adjacent depths.
template <class T>
ALWAYS_INLINE void store_depths(T* to, Floats first, Floats second) {
  if constexpr (std::is_same_v<T, float>) {
    store(to, first), store(to + kBlock, second);
  } else {
    const auto narrowed = [](Floats value) {
      if constexpr (std::is_integral_v<T>) return Words(value + kRounder);
      return (Words(value) + 0x8000) >> 16;
    };
    const Words pairs = (narrowed(first) & 0xffff) | narrowed(second) << 16;
    __builtin_memcpy(to, &pairs, sizeof pairs);
  }
}

template <class T, ValueType kType>
void unpack_panel(T* to, const Matrix& matrix, Index panel) {
  constexpr Index kPerWord = 32 / bits_of(kType);
  const Packing& packing = matrix.packing;
  const Index depth = matrix.depth, groups = groups_of(matrix);
  const auto* words = static_cast<const std::uint32_t*>(matrix.panels) +
                      panel * (depth / kPerWord) * kBlock;
  for (Index lane = 0; lane < kBlock; lane += kLanes) {
    // An integer format gets its column's scale back when the sums are finished.
    const Floats to_column = 1.f / load(matrix.scales + panel * kBlock + lane);
    for (Index group = 0; group < groups; ++group) {
      const Index at = (panel * groups + group) * kBlock + lane;
      const Floats scale = load_scales(packing, at) * to_column;
      const Floats shift = packing.zeros ? as_floats(load_as_ints(packing.zeros + at)) * scale
                                         : Floats{};
      const Index end = min((group + 1) * packing.group_size, depth);
      for (Index first = group * packing.group_size; first < end; first += kPerWord) {
        const Words word = load<Words>(words + first / kPerWord * kBlock + lane);
        UNROLLED for (int i = 0; i < kPerWord; i += 2)
          store_depths(to + (first + i) * kBlock + lane * kInterleave<T>,
                       extract<kType>(word, i) * scale - shift,
                       extract<kType>(word, i + 1) * scale - shift);
      }
    }
  }
}

// Returns a strip's blocks. A widened copy stays valid until the thread unpacks something else.
template <class T>
const void* widened(Strip strip) {
  const Matrix& matrix = strip.matrix;
  if constexpr (sizeof(T) > 1) {
    if (const ValueType type = matrix.packing.value_type; type != ValueType::none) {
      const Index bytes = kStrip * matrix.depth * sizeof(T);
      T* panels = reinterpret_cast<T*>(workspace(Workspace::unpacked, bytes));
      const auto unpack = type == ValueType::int4   ? unpack_panel<T, ValueType::int4>
                          : type == ValueType::fp4  ? unpack_panel<T, ValueType::fp4>
                          : type == ValueType::int8 ? unpack_panel<T, ValueType::int8>
                                                    : unpack_panel<T, ValueType::fp8>;
      unpack(panels, matrix, 2 * strip.index);
      unpack(panels + kBlock * matrix.depth, matrix, 2 * strip.index + 1);
      return panels;
    }
  }
  return strip.panels();
}

}  // namespace
}  // namespace headrace
