// The matmul microkernel, which multiplies a few rows of activations by a strip of 32 columns.
//
// Each sum is accumulated in the same order whatever else is in the tile. A token's result thus
// does not depend on the other tokens in the step, on chunking or on the number of threads.
#pragma once

#include "vec.h"

#ifdef __AMX_BF16__
#include "amx.h"
#endif

namespace headrace {
namespace {

// A block stores this many consecutive values of one column side by side.
template <class T>
constexpr Index kInterleave = std::is_same_v<T, float> ? 1 : 2;

template <class T>
constexpr Index block_offset(Index depth, Index column) {
  return (depth / kInterleave<T> * kBlock + column) * kInterleave<T> + depth % kInterleave<T>;
}

// Loads kLanes columns of a block in the form that multiply_add takes. Each lane holds one float or
// a pair of 16-bit values.
template <class T>
ALWAYS_INLINE auto load_columns(const T* columns, Index depth) {
  columns += depth / kInterleave<T> * kInterleave<T> * kBlock;
  if constexpr (std::is_same_v<T, float>)
    return load(columns);
  else if constexpr (std::is_same_v<T, std::int8_t>)
    return widen(columns);
  else if constexpr (std::is_same_v<Operand<T>, float>)
    return Floats(depth % 2 ? load<Words>(columns) & 0xffff0000 : load<Words>(columns) << 16);
  else
    return load<Words>(columns);
}

// Describes one small matmul, split along the depth into slices of 16. Each slice multiplies
// [row][16] activations by a left and a right block of weights.
template <class T>
struct Tile {
  Index rows, slices;
  const Operand<T>* x;  // Slice i reads its activations at x + i * x_step.
  Index x_step;
  const void* const* base;
  Index base_step = 0, offset = 0, offset_step = 0, to_right_block;
  float* out;  // The left block's 16 results for a row go to out + row * out_step.
  Index out_step, to_right_out;

  ALWAYS_INLINE const T* left_block(Index i) const {
    return static_cast<const T*>(base[i * base_step]) + offset + i * offset_step;
  }
};

// Prefetches the next operands a little with each slice, so that memory reads overlap with the
// arithmetic. The operands are `count` memory regions of equal length.
struct Prefetcher {
#ifdef WINOGRAD
  static constexpr int kLocality = 3;  // Zen 5 streams faster into the L1 cache than into the L2.
#else
  static constexpr int kLocality = 2;
#endif
  const void *const *region, *const *regions_end;
  Index length, step;
  const char *at = nullptr, *end = nullptr;

  Prefetcher(const void* const* regions, Index count, Index bytes, Index slices)
      : region(regions), regions_end(regions + count), length(bytes),
        step(64 * ceil_div(count * bytes, 64 * slices)) {}

  ALWAYS_INLINE void advance() {
    if (at >= end) [[unlikely]] {
      if (region == regions_end) return;
      at = static_cast<const char*>(*region++), end = at + length;
    }
    // Unrolling this loop lowers the bandwidth by a tenth on Zen 5.
    for (const char* stop = at + min(step, end - at); at < stop; at += 64)
      __builtin_prefetch(at, 0, kLocality);
  }
};

// Returns how many vectors of columns one pass covers. A tile with fewer rows has registers for
// more columns, and needs more columns to keep the multipliers busy.
constexpr Index vectors_for(Index rows) {
  Index vectors = kStrip / kLanes;
  while ((rows + 1) * vectors > 2 * (kTileRows + 1)) vectors /= 2;
  return vectors;
}

// Returns how many passes over its slices a tile needs to cover all columns of a strip.
constexpr Index passes_for(Index rows) {
  return kStrip / kLanes / vectors_for(min(rows, kTileRows));
}

// Computes one pass, starting at column `first`. Inlining this function would spill registers.
template <Index Rows, class T>
__attribute__((noinline)) void multiply_pass(const Tile<T>& tile, Index first, Prefetcher& shared) {
  constexpr Index kVectors = vectors_for(Rows), kDepthsAtOnce = 4 / sizeof(Operand<T>);
  const Index start = first / kBlock * tile.to_right_block + block_offset<T>(0, first % kBlock);
  Prefetcher ahead = shared;
  Sums<T> sums[Rows][kVectors] = {};
  for (Index i = 0; i < tile.slices; ++i) {
    ahead.advance();
    const Operand<T>* x = tile.x + i * tile.x_step;
    const T* left = tile.left_block(i) + start;
    UNROLLED for (Index depth = 0; depth < kBlock; depth += kDepthsAtOnce) {
      // The empty asm statement makes the compiler load each bfloat16 pair again for its second
      // half, instead of keeping the pair in a register.
      asm volatile("" : "+r"(left));
      decltype(load_columns(left, 0)) columns[kVectors];
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        const T* block = left + v * kLanes / kBlock * tile.to_right_block;
        columns[v] = load_columns(block + block_offset<T>(0, v * kLanes % kBlock), depth);
      }
      UNROLLED for (Index row = 0; row < Rows; ++row)
        UNROLLED for (Index v = 0; v < kVectors; ++v)
          sums[row][v] = multiply_add(sums[row][v], x + row * kBlock + depth, columns[v]);
    }
  }
  shared = ahead;
  float* out = tile.out + first / kBlock * tile.to_right_out + first % kBlock;
  const Index out_step = tile.out_step, to_right = tile.to_right_out;
  UNROLLED for (Index row = 0; row < Rows; ++row, out += out_step)
    UNROLLED for (Index v = 0; v < kVectors; ++v)
      store(out + v * kLanes / kBlock * to_right + v * kLanes % kBlock, as_floats(sums[row][v]));
}

// Calls body.operator()<Rows>() with Rows equal to `rows`.
template <Index Rows = kTileRows, Index kLeast = 1, class Body>
ALWAYS_INLINE void with_rows(Index rows, const Body& body) {
  if (rows == Rows)
    body.template operator()<Rows>();
  else if constexpr (Rows > kLeast)
    with_rows<Rows - 1, kLeast>(rows, body);
}

template <class T>
ALWAYS_INLINE void multiply_tile(const Tile<T>& tile, Prefetcher& ahead) {
  with_rows(tile.rows, [&]<Index Rows>() {
    for (Index first = 0; first < kStrip; first += vectors_for(Rows) * kLanes)
      multiply_pass<Rows>(tile, first, ahead);
  });
}

// One call to `multiply_tile` handles at most this many rows.
template <class T>
constexpr Index kMostRows = kTileRows;

#ifdef __AMX_BF16__
template <>
constexpr Index kMostRows<bfloat16> = 2 * kAmxRows;

template <>
ALWAYS_INLINE void multiply_tile(const Tile<bfloat16>& tile, Prefetcher& shared) {
  Prefetcher ahead = shared;
  AmxSums::configure(tile.rows, kBlock * sizeof(bfloat16));
  AmxSums sums(tile.rows);
  for (Index i = 0; i < tile.slices; ++i) {
    ahead.advance();
    const bfloat16* left = tile.left_block(i);
    sums.multiply_add(tile.x + i * tile.x_step, kBlock, left, left + tile.to_right_block);
  }
  shared = ahead;
  sums.store(tile.out, tile.out + tile.to_right_out, tile.out_step * sizeof(float));
}
#endif

// Scales one row and writes it into a tile of `rows` rows, which has the layout [block][row][16].
template <class O>
ALWAYS_INLINE void pack_row(O* tile, Index rows, Index row, const float* from, Index depth,
                            float scale = 1) {
  for (Index block = 0; block < depth / kBlock; ++block)
    UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes)
      store(tile + (block * rows + row) * kBlock + lane,
            load(from + block * kBlock + lane) * scale);
}

// Returns the scale at which a row of activations is rounded to int16.
inline float int16_scale(const float* row, Index depth) {
  return __builtin_sqrtf(sum_of_squares(row, depth) + 1e-30f) / kRowLength;
}

inline Index groups_of(const Matrix& matrix) {
  return ceil_div(matrix.depth, matrix.packing.group_size);
}

struct Strip {
  const Matrix& matrix;
  Index index;

  const void* panels() const {
    return static_cast<const char*>(matrix.panels) + index * matrix.strip_bytes;
  }
};

// Returns the size of each part when `total` is split evenly into parts of at most `limit`.
constexpr Index even_split(Index total, Index limit) {
  return ceil_div(total, ceil_div(total, limit));
}

}  // namespace
}  // namespace headrace
