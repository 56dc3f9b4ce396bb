// Accumulates a tile's sums in Intel's AMX registers. Blocks of bfloat16 and panels of bytes
// already have the layouts that the AMX instructions read.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

constexpr Index kAmxRows = 16, kAmxBytes = 64;  // This is the largest shape of an AMX register.

// Registers 0 to 3 hold the sums: upper left and right, then lower left and right. 4 and 5 hold the
// upper and lower activations, and 6 and 7 the left and right weights.
class AmxSums {
 public:
  // Shapes the registers for `rows` rows, of which one instruction takes `bytes` each.
  // Loading a configuration is slow, so this function skips the load if the current one matches.
  // The current one must be read each time, because torch changes it on the leading thread.
  static ALWAYS_INLINE void configure(Index rows, std::uint8_t bytes) {
    const std::uint8_t upper = min(rows, kAmxRows), lower = max(rows - kAmxRows, 1);
    const std::uint8_t words = bytes / 4;
    const Shapes wanted{
        1, {},
        {kAmxBytes, kAmxBytes, kAmxBytes, kAmxBytes, bytes, bytes, kAmxBytes, kAmxBytes},
        {upper, upper, lower, lower, upper, lower, words, words}};
    Shapes present;
    // The "memory" clobber is needed because GCC's tile loads do not declare what they read.
    asm volatile("sttilecfg %0" : "=m"(present) : : "memory");
    if (__builtin_memcmp(&present, &wanted, sizeof wanted))
      asm volatile("ldtilecfg %0" ::"m"(wanted));
  }

  ALWAYS_INLINE explicit AmxSums(Index rows) : has_lower_(rows > kAmxRows) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  // The rows of `x` are `step` values apart. The operands are bfloat16, or int8 and uint8.
  template <class X, class Weight>
  ALWAYS_INLINE void multiply_add(const X* x, Index step, const Weight* left, const Weight* right) {
#define DOT(sums, a, b)                             \
  if constexpr (sizeof(X) == 1) { _tile_dpbsud(sums, a, b); } else { _tile_dpbf16ps(sums, a, b); }
    _tile_loadd(4, x, step * sizeof(X));
    _tile_loadd(6, left, kAmxBytes);
    DOT(0, 4, 6)
    _tile_loadd(7, right, kAmxBytes);
    DOT(1, 4, 7)
    if (!has_lower_) return;
    _tile_loadd(5, x + kAmxRows * step, step * sizeof(X));
    DOT(2, 5, 6)
    DOT(3, 5, 7)
#undef DOT
  }

  ALWAYS_INLINE void store(void* left, void* right, Index step_bytes) const {
    _tile_stored(0, left, step_bytes);
    _tile_stored(1, right, step_bytes);
    if (!has_lower_) return;
    _tile_stored(2, static_cast<char*>(left) + kAmxRows * step_bytes, step_bytes);
    _tile_stored(3, static_cast<char*>(right) + kAmxRows * step_bytes, step_bytes);
  }

 private:
  struct alignas(64) Shapes {
    std::uint8_t palette, reserved[15];
    std::uint16_t bytes[16];
    std::uint8_t rows[16];
  };

  const bool has_lower_;
};

}  // namespace
}  // namespace headrace
