// RMS normalisation, fused with the residual add before it.
#pragma once

#include "vec.h"

namespace headrace {
namespace {

void norm(const Norm& op) {
  constexpr Index kWorthSharing = 8192;  // elements; below this, waking the threads costs more
#pragma omp parallel for schedule(static) if (op.rows * op.width > kWorthSharing)
  for (Index row = 0; row < op.rows; ++row) {
    float* residual = op.residual + row * op.width;
    Floats squares = {};
    for (Index i = 0; i < op.width; i += kLanes) {
      Floats value = load(residual + i);
      if (op.update) {
        value += load(op.update + row * op.width + i);
        store(residual + i, value);
      }
      squares += value * value;
    }
    const float scale = 1.f / __builtin_sqrtf(sum_of(squares) / op.width + op.epsilon);
    for (Index i = 0; i < op.width; i += kLanes)
      store(op.out + row * op.width + i, load(residual + i) * scale * load(op.weight + i));
  }
}

}  // namespace
}  // namespace headrace
