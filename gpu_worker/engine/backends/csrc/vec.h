// The vector layer: all that the kernels know about the instruction set they are compiled for.
//
// Kernel code has internal linkage and calls no standard library templates. Otherwise the linker
// could keep an AVX-512 copy of a shared inline function and run it on a CPU that lacks it.
#pragma once

#include "kernels.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace headrace {
namespace {

// A tile keeps 2 * kTileRows sums in registers and leaves a few for its operands.
#if defined(__AVX512F__)
constexpr Index kLanes = 16, kTileRows = 12;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kTileRows = 6;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kTileRows = 12;
#else
constexpr Index kLanes = 4, kTileRows = 6;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class Value = Floats>
ALWAYS_INLINE Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

ALWAYS_INLINE void store(float* to, Floats value) { __builtin_memcpy(to, &value, sizeof value); }
ALWAYS_INLINE Floats broadcast(float value) { return value - Floats{}; }
ALWAYS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

// Combines all lanes, in log2(kLanes) rounds.
template <class Combine>
ALWAYS_INLINE float reduce(Floats value, Combine combine) {
  UNROLLED for (Index distance = kLanes / 2; distance > 0; distance /= 2) {
    Floats partner;
    UNROLLED for (Index lane = 0; lane < kLanes; ++lane) partner[lane] = value[lane ^ distance];
    value = combine(value, partner);
  }
  return value[0];
}

ALWAYS_INLINE float sum_of(Floats value) {
  return reduce(value, [](Floats a, Floats b) { return a + b; });
}

ALWAYS_INLINE float max_of(Floats value) {
  return reduce(value, [](Floats a, Floats b) { return max(a, b); });
}

// e^x to about one part in 10^7. It is exactly 0 below -80, so masked scores weigh nothing.
ALWAYS_INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  x = x > 88.f ? broadcast(88.f) : x;
  const Floats rounded = x * 1.44269504f + kRounder;
  const Floats n = rounded - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, in two exact steps
  Floats series = r * (1.f / 720) + 1.f / 120;
  series = (((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r * r + r + 1.f;
  const Floats power = Floats((Words(rounded) + 127) << 23);
  return x < -80.f ? Floats{} : series * power;
}

ALWAYS_INLINE void narrow(float* to, float value) { *to = value; }

ALWAYS_INLINE void narrow(bfloat16* to, float value) {
  const auto bits = load<std::uint32_t>(&value);
  *to = bfloat16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);  // to nearest, ties to even
}

// Operand<T> is the type in which activations meet blocks of T.
#ifdef __AVX512BF16__
template <class T>
using Operand = T;

ALWAYS_INLINE void store(bfloat16* to, Floats value) {
  const __m256bh narrowed = _mm512_cvtneps_pbh(value);
  __builtin_memcpy(to, &narrowed, sizeof narrowed);
}

ALWAYS_INLINE Floats add_pair_products(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#else
template <class T>
using Operand = float;
#endif

}  // namespace
}  // namespace headrace
