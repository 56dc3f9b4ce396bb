// Matrix products over packed weights.
#pragma once

#include "tile.h"

namespace headrace {
namespace {

// A band of rows stays in the second-level cache while the weights stream past it.
constexpr Index kBandBytes = 384 << 10, kMinBandRows = 96;

// A share of the next pair of panels, fetched a little with each block so that memory and
// arithmetic overlap.
struct Lookahead {
  const char* from;
  Index bytes_per_block;
};

template <Index Rows, class T>
void multiply_tile(const Linear<T>& op, const Operand<T>* tile, Index first_row, Index pair,
                   Index lane, Lookahead ahead) {
  const Index panel = op.depth * kBlock;
  const T* left = op.weight + 2 * pair * panel + block_offset<T>(0, lane);
  Tile<Rows> sums;
  for (Index block = 0; block < op.depth / kBlock; ++block) {
    prefetch(ahead.from + block * ahead.bytes_per_block, ahead.bytes_per_block);
    sums.add(tile + block * Rows * kBlock, left + block * kBlockArea,
             left + panel + block * kBlockArea);
  }

  const Index width = op.gated ? kBlock : 2 * kBlock;
  float* out = op.out + (first_row * op.panel_pairs + pair) * width + lane;
  UNROLLED for (Index row = 0; row < Rows; ++row, out += op.panel_pairs * width) {
    if (op.gated) {
      store(out, sums.left[row] / (1.f + exp(-sums.left[row])) * sums.right[row]);
    } else {
      store(out, sums.left[row]);
      store(out + kBlock, sums.right[row]);
    }
  }
}

// Multiplies rows [begin, end), packed in tiles of `height`, by one pair of panels.
template <class T>
void multiply_band(const Linear<T>& op, const Operand<T>* packed, Index begin, Index end,
                   Index height, Index pair) {
  const Index passes = ceil_div(end - begin, height) * (kBlock / kLanes);
  const T* next = op.weight + (pair + 1) % op.panel_pairs * 2 * op.depth * kBlock;
  Lookahead ahead{reinterpret_cast<const char*>(next),
                  ceil_div(2 * kBlockArea * sizeof(T), passes)};
  for (Index row = begin; row < end; row += height) {
    for (Index lane = 0; lane < kBlock; lane += kLanes) {
      with_rows(min(height, end - row), [&]<Index Rows>() {
        multiply_tile<Rows>(op, packed + row * op.depth, row, pair, lane, ahead);
      });
      ahead.from += op.depth / kBlock * ahead.bytes_per_block;
    }
  }
}

// The size of each part when `total` is split evenly into parts of at most `limit`.
constexpr Index even_share(Index total, Index limit) {
  return ceil_div(total, ceil_div(total, limit));
}

template <class T>
void linear(const Linear<T>& op) {
  const Index row_bytes = op.depth * sizeof(Operand<T>);
  const Index height = even_share(op.rows, kTileRows);
  const Index band_limit = max(kMinBandRows, kBandBytes / row_bytes);
  const Index band_rows = height * even_share(ceil_div(op.rows, height), band_limit / height);
  const Index bands = ceil_div(op.rows, band_rows);
  auto* packed = reinterpret_cast<Operand<T>*>(workspace(op.rows * row_bytes));

#pragma omp parallel
  {
#pragma omp for schedule(static)
    for (Index row = 0; row < op.rows; ++row) {
      const Index first = row - row % height;
      pack_row(packed + first * op.depth, min(height, op.rows - first), row - first,
               op.x + row * op.depth, op.depth);
    }
#pragma omp for schedule(static) collapse(2) nowait
    for (Index band = 0; band < bands; ++band)
      for (Index pair = 0; pair < op.panel_pairs; ++pair)
        multiply_band(op, packed, band * band_rows, min((band + 1) * band_rows, op.rows), height,
                      pair);
  }
}

}  // namespace
}  // namespace headrace
