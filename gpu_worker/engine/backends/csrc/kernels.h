// What a program and the kernels agree on. kernels.cpp is compiled once per instruction set, and
// each build fills one Kernels table.
//
// Weights, keys and values are all stored as blocks of 16 (depth) by 16 (columns), so that one
// product routine serves them all. A float32 block is [depth][column]. Every other block is
// [depth / 2][column][2], which is what the dot-product instructions read. Between kernels,
// activations are always float32.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

using Index = std::int64_t;

constexpr Index kBlock = 16;  // also the tokens in a KV page
constexpr Index kBlockArea = kBlock * kBlock;
constexpr Index kStrip = 2 * kBlock;  // the columns that are multiplied together
constexpr Index kMaxHeadDim = 512;

enum class bfloat16 : std::uint16_t {};
enum class Format { float32, bfloat16, int16, int8 };
enum class Gate { none, silu, gelu };

// Integer sums are exact. By Cauchy-Schwarz none overflows 32 bits, since columns and rows are
// scaled to these Euclidean lengths at most, and rounding adds little to either.
constexpr Index kColumnLength = 65536, kRowLength = 32000, kMaxDepth = 1 << 18;

// A run of strips, each two panels that are 16 columns wide and `depth` deep. With a gate, they
// are a gate and an up panel, and yield activation(gate) * up.
struct Matrix {
  Format format;
  const void* panels;
  const float* scales;  // of each column, if the format is an integer one
  const float* biases;  // of each column, or null
  Index depth, strips, width, strip_bytes;
  Gate gate;
};

struct RmsNorm {
  const float* weight = nullptr;
  float epsilon = 0;
};

// out = x · matrix, with x normalised first if `norm` has a weight, and += if it accumulates.
struct Linear {
  const Matrix* matrix;
  const float* x;
  float* out;
  RmsNorm norm = {};
  bool accumulates = false;
  const Matrix* upcoming = nullptr;  // that of the next product, to be fetched ahead of time
};

// residual += update, if there is one; out = norm(residual).
struct Norm {
  float* residual;
  const float* update;
  float* out;
  Index width;
  RmsNorm norm;
};

// The first `parts` runs of `size` values in each row are normalised, each with its own weights.
struct PartNorm {
  const float* x;
  float* out;
  Index width, parts, size;
  RmsNorm norm;
};

// Attention cuts every context into segments at the same positions, and folds their results in
// order. So a result is the same whichever thread takes a segment, and whoever else reads it.
constexpr Index kSegmentPages = 16, kSegment = kSegmentPages * kBlock;
constexpr Index kGroupTokens = 16;

struct Token {
  Index row, position, first_visible;
  const std::int32_t* pages;
};

// Consecutive tokens of a group that attend to one segment, in the same pages.
struct Visit {
  Index first_token, tokens, segment;
  Index tokens_before;  // in all earlier visits
};

// Tokens that share pages: those of one sequence, or of several with a common prefix.
struct Group {
  Index first_token, tokens, first_visit, visits;
};

struct Itinerary {
  const Token* tokens;
  const Visit* visits;
  const Group* groups;
  Index visit_count, group_count;
};

// Rotates queries and keys, appends keys and values to the cache, and attends causally.
struct Attention {
  Format format;
  const float* qkv;     // [row][heads + 2 * kv_heads][head_dim]
  const float* rotary;  // [position][cosines, then sines]
  void* cache;          // [page][kv_head][keys, then values][head_dim / 16 blocks]
  float* out;           // [row][heads][head_dim]
  Index heads, kv_heads, head_dim;
};

struct Sampling {
  float temperature;  // 0 for the likeliest token
  float top_k, top_p, min_p;
  float draw;  // in (0, 1]
};

struct alignas(64) Cursor {
  Index next[2];
};

// One thread of those that run a program together. team.h has what they do.
struct Team {
  Index thread, size;
  Cursor* cursors;  // one for each thread
  std::byte** common;
  Index meetings = 0;
};

// Every thread of a team calls each of the first four.
struct Kernels {
  void (*linear)(const Linear&, Index rows, Team&);
  void (*norm)(const Norm&, Index rows, Team&);
  void (*part_norm)(const PartNorm&, Index rows, Team&);
  void (*attention)(const Attention&, const Itinerary& appending, const Itinerary& attending,
                    Team&);
  Index (*choose)(const float* logits, Index count, const Sampling&);
  double (*saturate)(Format, Index rounds);
  Format best_16_bits;
};

extern const Kernels portable, avx2, avx512, avx512_vnni, avx512_bf16, amx;

// Reusable memory of the calling thread, 64-byte aligned and valid until it next asks for that one.
enum class Workspace { own, common };
std::byte* workspace(Workspace, Index bytes);

}  // namespace headrace
