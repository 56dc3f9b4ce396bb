// The SIMD layer, which hides the instruction set from the kernels.
//
// Kernel code has internal linkage and calls no standard library functions. Otherwise the linker
// could keep an AVX-512 copy of a shared inline function and run it on a CPU without AVX-512.
#pragma once

#include <type_traits>

#include "kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace headrace {
namespace {

// A tile keeps 2 * kTileRows sums in registers and leaves a few registers for its operands.
#if defined(__AVX512F__)
constexpr Index kLanes = 16, kTileRows = 12;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kTileRows = 6;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kTileRows = 12;
#else
constexpr Index kLanes = 4, kTileRows = 6;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// On CPUs that must widen bfloat16 to float32, an int16 multiply does twice the work per
// instruction. AVX-512 without VNNI gains nothing, because the separate additions compete with the
// multiplies for the same two execution ports. Winograd's identity needs exact sums.
#if WINOGRAD || (!__AVX512BF16__ && (__AVX512VNNI__ || (__AVX2__ && !__AVX512F__)))
constexpr Format kBest16Bits = Format::int16;
#else
constexpr Format kBest16Bits = Format::bfloat16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
// Each lane of Words holds 32 raw bits, which may be a pair of 16-bit values.
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff(), kLog2E = 1.44269504f;
// Adding this constant to a float leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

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
ALWAYS_INLINE Floats as_floats(Floats value) { return value; }
ALWAYS_INLINE Floats as_floats(Ints value) { return __builtin_convertvector(value, Floats); }

// Stops the compiler from loading a value again for each of its uses.
ALWAYS_INLINE Words in_register(Words value) {
#ifdef __AVX512F__
  asm("" : "+v"(value));
#endif
  return value;
}

// Prefetches a range of memory into the L2 cache.
ALWAYS_INLINE void prefetch(const void* from, Index bytes) {
  for (Index offset = 0; offset < bytes; offset += 64)
    __builtin_prefetch(static_cast<const char*>(from) + offset, 0, 2);
}

// Combines all lanes, in log2(kLanes) rounds.
template <class Vector, class Combine>
ALWAYS_INLINE auto reduce(Vector value, Combine combine) {
  UNROLLED for (Index distance = kLanes / 2; distance > 0; distance /= 2) {
    Vector partner;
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

// Folds `count` floats, a multiple of kLanes, into four vectors that do not wait for each other.
template <class Vector, class Step, class Combine>
ALWAYS_INLINE Vector fold(const float* values, Index count, Vector start, Step step,
                          Combine combine) {
  Vector parts[] = {start, start, start, start};
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes)
    UNROLLED for (Index v = 0; v < 4; ++v) parts[v] = step(parts[v], load(values + i + v * kLanes));
  for (; i < count; i += kLanes) parts[0] = step(parts[0], load(values + i));
  return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
}

ALWAYS_INLINE float sum_of_squares(const float* values, Index count) {
  return sum_of(fold(
      values, count, Floats{}, [](Floats sum, Floats x) { return sum + x * x; },
      [](Floats a, Floats b) { return a + b; }));
}

// Returns the larger of `peak` and |x|. They are compared by their bits, so a NaN is never lost.
ALWAYS_INLINE Floats larger_magnitude(Floats peak, Floats x) {
  const Ints magnitude = Ints(x) & 0x7fffffff;
  return Floats(magnitude > Ints(peak) ? magnitude : Ints(peak));
}

constexpr auto kLarger = [](Floats peak, Floats x) { return larger_magnitude(peak, x); };

ALWAYS_INLINE float largest_magnitude(Floats peaks) { return reduce(peaks, kLarger); }

// The result is never 0, so that it can be divided by.
ALWAYS_INLINE float largest_magnitude(const float* values, Index count) {
  return largest_magnitude(fold(values, count, broadcast(1e-28f), kLarger, kLarger));
}

// Returns e^x for x <= 0, to about one part in 10^7. The result is exactly 0 below -80, so masked
// scores get no weight.
ALWAYS_INLINE Floats exp(Floats x) {
  const Floats rounded = x * kLog2E + kRounder;
  const Floats n = rounded - kRounder;
  // This computes r = x - n ln 2, with ln 2 split in two terms for accuracy.
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = r * (1.f / 720) + 1.f / 120;
  series = ((((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f) * r + 1.f;
  const Floats power = Floats((Words(rounded) + 127) << 23);
  return x < -80.f ? Floats{} : series * power;
}

// Returns 2^x for x <= 0 to about one part in 10^4, which is finer than bfloat16, in half the time.
// The result is exactly 0 from -127 down.
ALWAYS_INLINE Floats coarse_exp2(Floats x) {
  x = max(broadcast(-127), x);
  const Floats rounded = x + kRounder, r = x - (rounded - kRounder);
  const Floats series = ((r * 0.05500893f + 0.24221097f) * r + 0.69328293f) * r + 1.f;
  return Floats(Words(series) + (Words(rounded) << 23));
}

// Returns x * sigmoid(y). The caller must ensure that y has the same sign as x.
ALWAYS_INLINE Floats times_sigmoid(Floats x, Floats y) {
  const Floats small = exp(-max(y, -y));
  return (x < 0 ? x * small : x) / (1.f + small);
}

// GELU is in its tanh form, and (1 + tanh y) / 2 is sigmoid(2y).
ALWAYS_INLINE Floats activate(Gate gate, Floats x) {
  return times_sigmoid(x, gate == Gate::silu ? x : 1.59576912f * x * (1.f + 0.044715f * x * x));
}

ALWAYS_INLINE void narrow(float* to, float value) { *to = value; }

template <class Integer>
ALWAYS_INLINE void narrow(Integer* to, float value) {
  *to = Integer(load<std::int32_t>(&(value += kRounder)));
}

ALWAYS_INLINE void narrow(bfloat16* to, float value) {
  const auto bits = load<std::uint32_t>(&value);
  // This rounds to nearest, with ties to even.
  *to = bfloat16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

ALWAYS_INLINE void store_low_halves(std::int16_t* to, Ints values) {
  using Halves = std::int16_t __attribute__((vector_size(2 * kLanes)));
  const Halves low = __builtin_convertvector(values, Halves);
  __builtin_memcpy(to, &low, sizeof low);
}

ALWAYS_INLINE void store(std::int16_t* to, Floats value) {
  store_low_halves(to, Ints(value + kRounder));
}

ALWAYS_INLINE void store_low_bytes(std::int8_t* to, Ints values) {
#if defined(__AVX512F__)
  const __m128i low = _mm512_maskz_cvtepi32_epi8(-1, __m512i(values));
#else
  using Bytes = std::int8_t __attribute__((vector_size(4 * kLanes)));
  Bytes order = {};
  UNROLLED for (Index lane = 0; lane < kLanes; ++lane) order[lane] = 4 * lane;
  const Bytes low = __builtin_shuffle(Bytes(values), order);
#endif
  __builtin_memcpy(to, &low, kLanes);
}

// Loads kLanes values of int8 or uint16, and widens each to 32 bits.
template <class T>
ALWAYS_INLINE Ints load_as_ints(const T* from) {
#if defined(__AVX512F__)
  return Ints(sizeof(T) == 1 ? _mm512_maskz_cvtepi8_epi32(-1, load<__m128i>(from))
                             : _mm512_maskz_cvtepu16_epi32(-1, load<__m256i>(from)));
#elif defined(__AVX2__)
  return Ints(sizeof(T) == 1 ? _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from)))
                             : _mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

// Adds to one of a tile's totals. Those of a large tile must stay in memory: without the empty asm
// statement, the compiler tries to keep them in registers too, and spills the sums.
template <Index Rows>
ALWAYS_INLINE void add_scaled(float* total, Ints sum, Floats scale) {
  store(total, load(total) + as_floats(sum) * scale);
  if constexpr (Rows > kTileRows / 3) asm volatile("" ::: "memory");
}

// Loads 2 * kLanes signed bytes and widens each to 16 bits.
ALWAYS_INLINE Words widen(const std::int8_t* from) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  using Bytes = std::int8_t __attribute__((vector_size(2 * kLanes)));
  using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
  return Words(__builtin_convertvector(load<Bytes>(from), Shorts));
#endif
}

// Returns sum + a[0] * columns. The 16-bit overloads do the same for a[0] and a[1] at once.
// These use inline assembly because a tile needs nearly all of the registers. With intrinsics, the
// compiler reorders the instructions and spills sums, which can halve the speed.
ALWAYS_INLINE Floats multiply_add(Floats sum, const float* a, Floats columns) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(broadcast(*a)), "v"(columns));
  return sum;
#else
  return sum + *a * columns;
#endif
}

ALWAYS_INLINE Ints multiply_add(Ints sum, Words pair, Words columns) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(pair), "v"(columns));
  return sum;
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(pair), "x"(columns));
  return sum;
#elif defined(__AVX2__)
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(pair), "v"(columns));
  return sum;
#else
  sum += (Ints(pair << 16) >> 16) * (Ints(columns << 16) >> 16) +
         (Ints(pair) >> 16) * (Ints(columns) >> 16);
#ifdef __aarch64__
  // The empty asm statement stops the compiler from reordering the sums and spilling registers.
  asm volatile("" : "+w"(sum));
#endif
  return sum;
#endif
}

ALWAYS_INLINE Ints multiply_add(Ints sum, const std::int16_t* a, Words columns) {
  return multiply_add(sum, load<std::uint32_t>(a) + Words{}, columns);
}

// This overload takes a[0] to a[3], and four unsigned bytes in each lane. It needs kHasVnni.
ALWAYS_INLINE Ints multiply_add(Ints sum, const std::int8_t* a, [[maybe_unused]] Words columns) {
  [[maybe_unused]] const Words four = load<std::uint32_t>(a) + Words{};
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(columns), "v"(four));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(columns), "x"(four));
#else
  __builtin_trap();
#endif
  return sum;
}

#ifdef __AVX512BF16__
using Bfloat16Operand = bfloat16;

ALWAYS_INLINE void store(bfloat16* to, Floats value) {
  const __m256bh narrowed = _mm512_cvtneps_pbh(value);
  __builtin_memcpy(to, &narrowed, sizeof narrowed);
}

ALWAYS_INLINE Floats multiply_add(Floats sum, const bfloat16* a, Words columns) {
  const Words pair = load<std::uint32_t>(a) + Words{};
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(pair), "v"(columns));
  return sum;
}
#else
using Bfloat16Operand = float;
#endif

// For weights of type T, Operand<T> is the type that activations are converted to, and Sums<T> is
// the type of the accumulators.
template <class T>
using Operand = std::conditional_t<std::is_integral_v<T>, std::int16_t,
                                   std::conditional_t<sizeof(T) == 2, Bfloat16Operand, float>>;
template <class T>
using Sums = std::conditional_t<std::is_integral_v<T>, Ints, Floats>;

}  // namespace
}  // namespace headrace
