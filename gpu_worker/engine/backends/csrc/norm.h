// RMS normalisation. When a matmul follows a norm, Program fuses the norm into the matmul.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

inline void normalize(float* to, const float* row, Index width, const RmsNorm& norm) {
  const float scale = 1.f / __builtin_sqrtf(sum_of_squares(row, width) / width + norm.epsilon);
  for (Index i = 0; i < width; i += kLanes)
    store(to + i, load(row + i) * scale * load(norm.weight + i));
}

inline void norm(const Norm& op, Index rows, Team& team) {
  parallel_for(team, rows, [&](Index row) {
    float* residual = op.residual + row * op.width;
    for (Index i = 0; op.update && i < op.width; i += kLanes)
      store(residual + i, load(residual + i) + load(op.update + row * op.width + i));
    normalize(op.out + row * op.width, residual, op.width, op.norm);
  });
}

inline void grouped_norm(const GroupedNorm& op, Index rows, Team& team) {
  parallel_for(team, rows, [&](Index row) {
    const float* x = op.x + row * op.width;
    float* out = op.out + row * op.width;
    const Index end = op.groups * op.size;
    for (Index at = 0; at < end; at += op.size)
      normalize(out + at, x + at, op.size, {op.norm.weight + at, op.norm.epsilon});
    __builtin_memcpy(out + end, x + end, (op.width - end) * sizeof(float));
  });
}

}  // namespace
}  // namespace headrace
