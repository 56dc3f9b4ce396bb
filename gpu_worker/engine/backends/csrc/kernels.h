// What the bindings and the kernels agree on. kernels.cpp is compiled once per instruction set,
// and each build fills one Kernels table.
//
// Weights, keys and values are all stored as blocks of 16 (depth) by 16 (columns), so that one
// product routine serves them all. A float32 block is [depth][column]. A bfloat16 block is
// [depth / 2][column][2], which is what the dot-product instructions read, and which other CPUs
// widen with one shift or mask. Activations are always float32.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

using Index = std::int64_t;

constexpr Index kBlock = 16;  // also the tokens in a KV page
constexpr Index kBlockArea = kBlock * kBlock;
constexpr Index kSpanTokens = 12;
constexpr Index kMaxHeadDim = 512;

enum class bfloat16 : std::uint16_t {};

// out = x · weightᵀ. The weight is a run of panels, each 16 columns wide and `depth` deep, taken
// two at a time. If gated, each pair is a gate and an up panel, and yields silu(gate) * up.
template <class T>
struct Linear {
  const float* x;
  const T* weight;
  float* out;
  Index rows, depth, panel_pairs;
  bool gated;
};

// Up to kSpanTokens consecutive new tokens of one sequence: the unit of work in attention.
struct Span {
  Index first_row, first_position, tokens;
  const std::int32_t* pages;
};

// Rotates queries and keys, appends keys and values to the cache, and attends causally.
template <class T>
struct Attention {
  const float* qkv;     // [row][heads + 2 * kv_heads][head_dim]
  const float* rotary;  // [position][cosines, then sines]
  T* cache;             // [page][kv_head][keys, then values][head_dim / 16 blocks]
  float* out;           // [row][heads][head_dim]
  const Span* spans;
  Index span_count, longest_context, heads, kv_heads, head_dim;
};

// residual += update, if there is one; out = rms_norm(residual) * weight.
struct Norm {
  float* residual;
  const float* update;
  const float* weight;
  float* out;
  Index rows, width;
  float epsilon;
};

template <class T>
struct TypedKernels {
  void (*linear)(const Linear<T>&);
  void (*attention)(const Attention<T>&);
};

struct Kernels : TypedKernels<float>, TypedKernels<bfloat16> {
  void (*norm)(const Norm&);
};

extern const Kernels portable, avx2, avx512, avx512_bf16;

// The calling thread's reusable workspace, 64-byte aligned and valid until its next call.
std::byte* workspace(Index bytes);

}  // namespace headrace
