// The types that a Program and the kernels share. kernels.cpp is compiled once per instruction set,
// and each build fills one Kernels table.
//
// Weights, keys and values are all stored as blocks of 16 (depth) by 16 (columns), so that one
// matmul routine serves them all. "Depth" is the inner dimension of a matmul. A float32 block is
// [depth][column]. A block of any other type is [depth / 2][column][2], which is what the
// 16-bit dot-product instructions read. bytes.h and `Packing` describe the two other layouts of
// weights. Between kernels, activations are always float32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "team.h"

namespace headrace {

constexpr Index kBlock = 16;  // A KV cache page also holds this many tokens.
constexpr Index kBlockArea = kBlock * kBlock;
constexpr Index kStrip = 2 * kBlock;  // A strip is the columns that are multiplied together.
constexpr Index kMaxHeadDim = 512;

enum class bfloat16 : std::uint16_t {};
enum class Format { float32, bfloat16, int16, int8, w8a8 };
enum class Gate { none, silu, gelu };

// Integer weight columns and activation rows are scaled to at most these Euclidean lengths, and
// rounding adds little. By Cauchy-Schwarz, no integer dot product then overflows 32 bits.
constexpr Index kColumnLength = 65536, kRowLength = 32000, kMaxDepth = 1 << 18;
constexpr Index kMaxInt8Group = 65536;  // Such a group of bytes is no longer than kColumnLength.
constexpr Index kMaxInt16Weight = 16383;  // This leaves room for the additions of winograd.h.

enum class ValueType { none, int4, int8, fp8, fp4 };
consteval int bits_of(ValueType type) {
  return type == ValueType::int4 || type == ValueType::fp4 ? 4 : 8;
}
enum class ScaleType { float32, bfloat16, float16 };

// Describes a matrix of (value - zero) * scale, where a scale covers `group_size` adjacent depths.
// Its panels are then 32-bit words of [depth / values per word][column], and an integer value is
// stored plus 8 or 128, which makes it unsigned. An fp4 value is stored as an int4 that names one
// of its 16 levels, in ascending order. grouped.h and unpack.h read such a matrix.
struct Packing {
  ValueType value_type = ValueType::none;
  ScaleType scale_type = ScaleType::float32;
  const void* scales = nullptr;        // The layout is [panel][group][column].
  const std::int8_t* zeros = nullptr;  // The layout is the same, or the pointer is null.
  Index group_size = 0;
  const std::int32_t* order = nullptr;  // If this is set, depth i multiplies input order[i].
};

// A packed weight matrix is a sequence of strips. A strip is two panels, each 16 columns wide and
// `depth` deep. In a gated matrix the two are a gate panel and an up panel, and the strip's output
// is activation(gate) * up.
struct Matrix {
  Format format;
  const void* panels;
  const float* scales;  // Integer formats have one scale per column.
  const float* biases;  // There is one bias per column, or the pointer is null.
  Index depth, strips, width, strip_bytes;
  Gate gate;
  Index inputs = depth;  // An `order` may repeat some of the inputs.
  Packing packing = {};
  Gate activation = Gate::none;  // A matrix with no gate may apply this to its outputs.
};

struct RmsNorm {
  const float* weight = nullptr;
  float epsilon = 0;
};

// Computes out = x · matrix, or out += x · matrix if `accumulates` is set. If `norm` has a weight,
// x is normalised first.
struct Linear {
  const Matrix* matrix;
  const float* x;
  float* out;
  RmsNorm norm = {};
  bool accumulates = false;
  const Matrix* upcoming = nullptr;  // The next matmul's weights are prefetched.
};

// Computes out = the weighted sum of the gated MLPs that the router chooses for each row of x.
struct Experts {
  const Matrix *router, *gate_ups, *downs;
  Index count, per_token;
  bool normalizes;  // If this is set, the weights of a row's chosen experts add up to 1.
  const float* x;
  float *logits, *out;
};

// Computes out[slot] = x[slot / slots_per_row] · matrices[chosen[slot]], with a row for each slot.
struct Stacked {
  const Matrix* matrices;
  Index count, slots_per_row;
  const float* x;
  const std::int64_t* chosen;
  float* out;
};

// Takes each sequence's recurrent state through its rows. delta.h has the arithmetic.
struct GatedDelta {
  const float* x;               // The layout is [row][queries, keys, then values].
  const float* weights;         // The layout of the convolution is [tap][channel].
  const float *decays, *rates;  // The layout is [row][value head].
  float* histories;             // These are the last rows of x, as [slot][taps - 1][channel].
  float* states;                // The layout is [slot][value head][value_dim / 16][key_dim][16].
  float* out;
  const std::int32_t *query_starts, *slots;
  Index sequences, taps, key_heads, value_heads, key_dim, value_dim;

  __attribute__((always_inline)) Index channels() const {
    return 2 * key_heads * key_dim + value_heads * value_dim;
  }
};

// Adds `update` to `residual` unless `update` is null, and then computes out = norm(residual).
struct Norm {
  float* residual;
  const float* update;
  float* out;
  Index width;
  RmsNorm norm;
};

// Normalises the first `groups` slices of each row, such as the query and key heads. Each slice has
// `size` values and its own weights. The rest of the row is copied.
struct GroupedNorm {
  const float* x;
  float* out;
  Index width, groups, size;
  RmsNorm norm;
};

// Attention splits every context into segments at fixed positions and merges the segments' results
// in order. The output is thus the same whichever thread computes a segment, and whichever other
// sequences share the segment.
constexpr Index kSegmentPages = 16, kSegment = kSegmentPages * kBlock;
constexpr Index kGroupTokens = 16;

struct Token {
  Index row, position, first_visible, last_visible;
  const std::int32_t* pages;
};

// A visit is one pass over one segment of the KV cache, made for consecutive tokens of a group that
// read that segment from the same pages.
struct Visit {
  Index first_token, tokens, segment;
  Index tokens_before;  // This is the sum of `tokens` over all earlier visits.
};

// A group is up to kGroupTokens tokens that share pages, because they belong to one sequence or to
// sequences with a common prefix.
struct Group {
  Index first_token, tokens, first_visit, visits;
};

struct AttentionPlan {
  const Token* tokens;
  const Visit* visits;
  const Group* groups;
  Index visit_count, group_count;
};

// Rotates queries and keys, appends keys and values to the cache, and attends causally.
// In an int8 cache, each KV head's blocks are followed by 16 key scales and 16 value scales.
struct Attention {
  Format format;
  const float* qkv;     // The layout is [row][heads + 2 * kv_heads][head_dim].
  const float* rotary;  // The layout is [position][cosines, then sines], or it is null.
  void* cache;          // The layout is [page][kv_head][keys, then values][head_dim / 16 blocks].
  float* out;           // The layout is [row][heads][head_dim].
  Index heads, kv_heads, head_dim;
  float softcap;       // Unless this is 0, a score becomes softcap * tanh(score / softcap).
  const float* sinks;  // If this is set, each head's softmax has one more score, with no value.
};

struct Sampling {
  float temperature;  // A temperature of 0 means greedy decoding.
  float top_k, top_p, min_p;
  float draw;  // This is a uniform random number in (0, 1].
};

// The kernels built for one instruction set.
struct Kernels {
  void (*linear)(const Linear&, Index rows, Team&);
  void (*experts)(const Experts&, Index rows, Team&);
  void (*stacked)(const Stacked&, Index slots, Team&);
  void (*gated_delta)(const GatedDelta&, Index rows, Team&);
  void (*norm)(const Norm&, Index rows, Team&);
  void (*grouped_norm)(const GroupedNorm&, Index rows, Team&);
  void (*attention)(const Attention&, const AttentionPlan& appending,
                    const AttentionPlan& attending, Team&);
  Index (*sample)(const float* logits, Index count, const Sampling&);
  // Fills part of a dense matrix from [column][depth] weights, which are divided by its scales.
  void (*fill_panels)(const Matrix&, Format, const void* weights, Index first_column,
                      Index end_column, Team&);
  double (*saturate)(const Matrix&, Index rounds);
  Format best_16_bits;
  bool multiplies_bytes;  // If this is set, the kernels take the format w8a8.
};

extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16,
    avx512_winograd, amx;

// Returns the calling thread's scratch buffer of the given kind, aligned to 64 bytes. The buffer
// stays valid until the same thread asks for the same kind again. The leader shares its `common`
// buffer with its helpers, and an item uses the other two for itself.
enum class Workspace { own, common, unpacked };
std::byte* workspace(Workspace, Index bytes);

}  // namespace headrace
