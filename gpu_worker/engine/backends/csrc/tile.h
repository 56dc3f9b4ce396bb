// The one product routine: a few rows of activations times a strip of 32 columns.
//
// Each sum is taken in the same order whatever else is in the tile. A token's result therefore
// does not depend on its neighbours, on chunking or on the number of threads.
#pragma once

#include "vec.h"

#ifdef __AMX_BF16__
#include "amx.h"
#endif

namespace headrace {
namespace {

// How many depths of one column lie side by side in a block.
template <class T>
constexpr Index kInterleave = std::is_same_v<T, float> ? 1 : 2;

template <class T>
constexpr Index block_offset(Index depth, Index column) {
  return (depth / kInterleave<T> * kBlock + column) * kInterleave<T> + depth % kInterleave<T>;
}

// kLanes columns of a block as add_products takes them, at one depth or at two.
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

// A product, as `slices` of 16 depths. Slice i multiplies [row][16] activations by two blocks.
template <class T>
struct Tile {
  Index rows, slices;
  const Operand<T>* x;  // + i * x_step
  Index x_step;
  const void* const* base;
  Index base_step = 0, offset = 0, offset_step = 0, to_right_block;
  float* out;  // + row * out_step, for the left block's 16 columns
  Index out_step, to_right_out;

  ALWAYS_INLINE const T* left_block(Index i) const {
    return static_cast<const T*>(base[i * base_step]) + offset + i * offset_step;
  }
};

// Fetches what will be multiplied next, a little with each slice, so that memory and arithmetic
// overlap. It is `count` stretches of one length.
struct Lookahead {
  const void *const *stretch, *const *end;
  Index length, step, offset = 0;

  Lookahead(const void* const* stretches, Index count, Index bytes, Index slices)
      : stretch(stretches), end(stretches + count), length(bytes),
        step(64 * ceil_div(count * bytes, 64 * slices)) {}

  ALWAYS_INLINE void advance() {
    if (stretch == end) return;
    prefetch(static_cast<const char*>(*stretch) + offset, min(step, length - offset));
    if ((offset += step) >= length) offset = 0, ++stretch;
  }
};

// Fewer rows leave registers for more columns, and need them to keep the multipliers busy.
constexpr Index vectors_for(Index rows) {
  Index vectors = kStrip / kLanes;
  while ((rows + 1) * vectors > 2 * (kTileRows + 1)) vectors /= 2;
  return vectors;
}

// How many times a tile goes through its slices.
constexpr Index passes_for(Index rows) { return kStrip / kLanes / vectors_for(min(rows, kTileRows)); }

// One pass, over the columns from `first`. Inlined into its callers, it would spill registers.
template <Index Rows, class T>
__attribute__((noinline)) void multiply_pass(const Tile<T>& tile, Index first, Lookahead& shared) {
  constexpr Index kVectors = vectors_for(Rows), kDepthsAtOnce = 4 / sizeof(Operand<T>);
  const Index start = first / kBlock * tile.to_right_block + block_offset<T>(0, first % kBlock);
  Lookahead ahead = shared;
  Sums<T> sums[Rows][kVectors] = {};
  for (Index i = 0; i < tile.slices; ++i) {
    ahead.advance();
    const Operand<T>* x = tile.x + i * tile.x_step;
    const T* left = tile.left_block(i) + start;
    UNROLLED for (Index depth = 0; depth < kBlock; depth += kDepthsAtOnce) {
      asm volatile("" : "+r"(left));  // a pair is loaded again, or it would hold on to a register
      decltype(load_columns(left, 0)) columns[kVectors];
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        const T* block = left + v * kLanes / kBlock * tile.to_right_block;
        columns[v] = load_columns(block + block_offset<T>(0, v * kLanes % kBlock), depth);
      }
      UNROLLED for (Index row = 0; row < Rows; ++row)
        UNROLLED for (Index v = 0; v < kVectors; ++v)
          sums[row][v] = add_products(sums[row][v], x + row * kBlock + depth, columns[v]);
    }
  }
  shared = ahead;
  float* out = tile.out + first / kBlock * tile.to_right_out + first % kBlock;
  const Index out_step = tile.out_step, to_right = tile.to_right_out;
  UNROLLED for (Index row = 0; row < Rows; ++row, out += out_step)
    UNROLLED for (Index v = 0; v < kVectors; ++v)
      store(out + v * kLanes / kBlock * to_right + v * kLanes % kBlock, as_floats(sums[row][v]));
}

template <class T, Index Rows = kTileRows>
ALWAYS_INLINE void multiply(const Tile<T>& tile, Lookahead& ahead) {
  if (tile.rows == Rows) {
    for (Index first = 0; first < kStrip; first += vectors_for(Rows) * kLanes)
      multiply_pass<Rows>(tile, first, ahead);
  } else if constexpr (Rows > 1) {
    multiply<T, Rows - 1>(tile, ahead);
  }
}

// The most rows of one call to `multiply`.
template <class T>
constexpr Index kMostRows = kTileRows;

#ifdef __AMX_BF16__
template <>
constexpr Index kMostRows<bfloat16> = 2 * MatrixSums::kHalf;

template <>
ALWAYS_INLINE void multiply(const Tile<bfloat16>& tile, Lookahead& shared) {
  Lookahead ahead = shared;
  MatrixSums sums(tile.rows);
  for (Index i = 0; i < tile.slices; ++i) {
    ahead.advance();
    const bfloat16* left = tile.left_block(i);
    sums.add_products(tile.x + i * tile.x_step, left, left + tile.to_right_block);
  }
  shared = ahead;
  sums.store(tile.out, tile.out + tile.to_right_out, tile.out_step);
}
#endif

// Lays out one row of `rows` as slices hold them: [block][row][16].
template <class O>
ALWAYS_INLINE void pack_row(O* tile, Index rows, Index row, const float* from, Index depth,
                            float scale = 1) {
  for (Index block = 0; block < depth / kBlock; ++block)
    UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes)
      store(tile + (block * rows + row) * kBlock + lane, load(from + block * kBlock + lane) * scale);
}

// The size of each part when `total` is split evenly into parts of at most `limit`.
constexpr Index even_share(Index total, Index limit) {
  return ceil_div(total, ceil_div(total, limit));
}

// Calls body.operator()<T>() with the type that a format stores.
template <class Body>
auto with_type(Format format, Body body) {
  if (format == Format::float32) return body.template operator()<float>();
  if (format == Format::bfloat16) return body.template operator()<bfloat16>();
  if (format == Format::int16) return body.template operator()<std::int16_t>();
  return body.template operator()<std::int8_t>();
}

}  // namespace
}  // namespace headrace
