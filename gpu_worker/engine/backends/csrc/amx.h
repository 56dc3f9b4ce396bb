// Accumulates a tile's sums in Intel's AMX registers. A bfloat16 block already has the layout that
// the AMX instructions read.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

// Registers 0 to 3 hold the sums: upper left and right, then lower left and right. 4 and 5 hold the
// upper and lower activations, and 6 and 7 the left and right blocks.
class MatrixSums {
 public:
  static constexpr Index kHalf = 16;  // An AMX register holds at most this many rows.

  ALWAYS_INLINE explicit MatrixSums(Index rows) : has_lower_(rows > kHalf) {
    shape_for(rows);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  // The activations `x` have the layout [row][16].
  ALWAYS_INLINE void multiply_add(const bfloat16* x, const bfloat16* left, const bfloat16* right) {
    _tile_loadd(4, x, kActivationBytes);
    _tile_loadd(6, left, kRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right, kRowBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (!has_lower_) return;
    _tile_loadd(5, x + kHalf * kBlock, kActivationBytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }

  ALWAYS_INLINE void store(float* left, float* right, Index step) const {
    _tile_stored(0, left, step * sizeof(float));
    _tile_stored(1, right, step * sizeof(float));
    if (!has_lower_) return;
    _tile_stored(2, left + kHalf * step, step * sizeof(float));
    _tile_stored(3, right + kHalf * step, step * sizeof(float));
  }

 private:
  static constexpr Index kRowBytes = 64, kActivationBytes = kBlock * sizeof(bfloat16);

  struct alignas(64) Shapes {
    std::uint8_t palette, reserved[15];
    std::uint16_t bytes[16];
    std::uint8_t rows[16];
  };

  // Loading a tile configuration is slow, so this function skips the load if the current one
  // matches. The current one must be read each time, because torch changes it on the same threads.
  static ALWAYS_INLINE void shape_for(Index rows) {
    const std::uint8_t upper = min(rows, kHalf), lower = max(rows - kHalf, 1), pairs = kBlock / 2;
    const Shapes wanted{1, {},
                        {kRowBytes, kRowBytes, kRowBytes, kRowBytes, kActivationBytes,
                         kActivationBytes, kRowBytes, kRowBytes},
                        {upper, upper, lower, lower, upper, lower, pairs, pairs}};
    Shapes present;
    // The "memory" clobber is needed because GCC's tile loads do not declare what they read.
    asm volatile("sttilecfg %0" : "=m"(present) : : "memory");
    if (__builtin_memcmp(&present, &wanted, sizeof wanted))
      asm volatile("ldtilecfg %0" ::"m"(wanted));
  }

  const bool has_lower_;
};

}  // namespace
}  // namespace headrace
