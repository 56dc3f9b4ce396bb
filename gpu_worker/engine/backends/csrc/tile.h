// The one product routine: a few rows of activations times two vectors of columns.
//
// Each sum is taken in the same order whatever else is in the tile. A token's result therefore
// does not depend on its neighbours, on chunking or on the number of threads.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

// How many depths of one column lie side by side in a block.
template <class T>
constexpr Index kInterleave = 4 / sizeof(T);

template <class T>
constexpr Index block_offset(Index depth, Index column) {
  return (depth / kInterleave<T> * kBlock + column) * kInterleave<T> + depth % kInterleave<T>;
}

ALWAYS_INLINE Floats load_depth(const float* columns, Index depth) {
  return load(columns + depth * kBlock);
}

ALWAYS_INLINE Floats load_depth(const bfloat16* columns, Index depth) {
  const Words pairs = load<Words>(columns + depth / 2 * 2 * kBlock);
  return Floats(depth % 2 ? pairs & 0xffff0000 : pairs << 16);
}

template <Index Rows>
struct Tile {
  Floats left[Rows] = {}, right[Rows] = {};

  // Adds rows[Rows][16] times kLanes columns of each of two blocks.
  template <class T>
  ALWAYS_INLINE void add(const float* rows, const T* left_columns, const T* right_columns) {
    _Pragma("GCC unroll 1") for (Index pair = 0; pair < kBlock / 2; ++pair) {
      UNROLLED for (Index depth = 0; depth < 2; ++depth) {
        const Floats l = load_depth(left_columns, depth), r = load_depth(right_columns, depth);
        UNROLLED for (Index row = 0; row < Rows; ++row) {
          left[row] += rows[row * kBlock + depth] * l;
          right[row] += rows[row * kBlock + depth] * r;
        }
      }
      rows += 2, left_columns += 2 * kBlock, right_columns += 2 * kBlock;
    }
  }

#ifdef __AVX512BF16__
  ALWAYS_INLINE void add(const bfloat16* rows, const bfloat16* left_columns,
                         const bfloat16* right_columns) {
    _Pragma("GCC unroll 2") for (Index depth = 0; depth < kBlock; depth += 2) {
      const Words l = load<Words>(left_columns + depth * kBlock);
      const Words r = load<Words>(right_columns + depth * kBlock);
      UNROLLED for (Index row = 0; row < Rows; ++row) {
        const Words pair = load<std::uint32_t>(rows + row * kBlock + depth) + Words{};
        left[row] = add_pair_products(left[row], pair, l);
        right[row] = add_pair_products(right[row], pair, r);
      }
    }
  }
#endif
};

// Lays out one row of a tile's activations as add() reads them: [block][row][16].
template <class O>
ALWAYS_INLINE void pack_row(O* tile, Index rows, Index row, const float* from, Index depth) {
  for (Index block = 0; block < depth / kBlock; ++block)
    UNROLLED for (Index lane = 0; lane < kBlock; lane += kLanes)
      store(tile + (block * rows + row) * kBlock + lane, load(from + block * kBlock + lane));
}

// Asks for memory that will be needed soon, into the second-level cache.
ALWAYS_INLINE void prefetch(const void* from, Index bytes) {
  for (Index offset = 0; offset < bytes; offset += 64)
    __builtin_prefetch(static_cast<const char*>(from) + offset, 0, 2);
}

// Calls body.operator()<rows>(), so that the size of a tile is known when it is compiled.
template <Index Rows = kTileRows, class Body>
ALWAYS_INLINE void with_rows(Index rows, Body body) {
  if (rows == Rows)
    body.template operator()<Rows>();
  else if constexpr (Rows > 1)
    with_rows<Rows - 1>(rows, body);
}

}  // namespace
}  // namespace headrace
