// A mixture of experts as one kernel.
//
// A slot is one of the choices of one token. The slots are sorted by their expert, so that each
// expert's weights are read once for all of its rows. The threads share the strips of all experts.
#pragma once

#include "linear.h"

namespace headrace {
namespace {

// The arrays that the threads share while they run one layer's experts.
struct Routing {
  Index *chosen, *place;   // These hold each slot's expert, and its index in the sorted order.
  Index* sorted;           // This holds the slots in that order.
  Index *starts, *active;  // These hold each expert's first index, and the experts that have any.
  Index active_count = 0;
  float *shares, *row_scales, *inner, *results;
  std::byte* packed;

  // Takes the arrays from the shared workspace, for experts that have one or two matrices each.
  Routing(Index experts, Index slots, const Matrix& first, const Matrix& last) {
    const Index bytes = lay_out(nullptr, experts, slots, first, last);
    lay_out(workspace(Workspace::common, bytes), experts, slots, first, last);
  }

  // Lays the arrays out in `memory`, which may be null, and returns the bytes that they take.
  Index lay_out(std::byte* memory, Index experts, Index slots, const Matrix& first,
                const Matrix& last) {
    Index used = 0;
    const auto take = [&]<class T>(T*& array, Index size) {
      array = memory ? reinterpret_cast<T*>(memory + used) : nullptr;
      used += 64 * ceil_div(size * sizeof(T), 64);
    };
    take(chosen, slots), take(place, slots), take(sorted, slots);
    take(starts, experts + 1), take(active, experts);
    take(shares, slots), take(row_scales, slots);
    take(inner, slots * first.width), take(results, slots * last.width);
    take(packed, slots * max(packed_row_bytes(first), packed_row_bytes(last)));
    return used;
  }

  // Chooses a token's likeliest experts. Its logits are overwritten.
  void choose(const Experts& op, Index row) const {
    float *logits = op.logits + row * op.count, *own = shares + row * op.per_token;
    float peak = logits[0], total = 0, kept = 0;
    for (Index expert = 1; expert < op.count; ++expert)
      if (logits[expert] > peak) peak = logits[expert];
    for (Index expert = 0; expert < op.count; ++expert)
      total += logits[expert] = exp(broadcast(logits[expert] - peak))[0];
    for (Index rank = 0; rank < op.per_token; ++rank) {
      Index best = 0;
      for (Index expert = 1; expert < op.count; ++expert)
        if (logits[expert] > logits[best]) best = expert;
      chosen[row * op.per_token + rank] = best;
      kept += own[rank] = logits[best];
      logits[best] = -1;
    }
    for (Index rank = 0; rank < op.per_token; ++rank) own[rank] /= op.normalizes ? kept : total;
  }

  void sort(Index experts, Index slots) {
    for (Index expert = 0; expert <= experts; ++expert) starts[expert] = 0;
    for (Index slot = 0; slot < slots; ++slot) place[slot] = starts[chosen[slot] + 1]++;
    for (Index expert = 0; expert < experts; ++expert) {
      if (starts[expert + 1]) active[active_count++] = expert;
      starts[expert + 1] += starts[expert];
    }
    for (Index slot = 0; slot < slots; ++slot) sorted[place[slot] += starts[chosen[slot]]] = slot;
  }

  // Multiplies each sorted slot's input by its expert's matrix. `input_of` takes the sorted index.
  template <class Weights, class InputOf>
  void multiply(const Matrix* matrices, InputOf input_of, float* out, Index slots,
                Team& team) const {
    const auto with_matmul = [&](Index expert, auto body) {
      const Index first = starts[expert];
      const Linear op{matrices + expert, nullptr, out + first * matrices->width};
      body(Matmul<Weights>{op, starts[expert + 1] - first,
                           packed + first * Weights::row_bytes(*matrices), row_scales + first});
    };
    parallel_for(team, slots, [&](Index index) {
      const Index expert = chosen[sorted[index]];
      with_matmul(expert, [&](auto each) { each.pack(index - starts[expert], input_of(index)); });
    });
    const Index strips = matrices->strips, items = active_count * strips;
    parallel_for(team, items, [&](Index item) {
      const Index following = (item + 1) % items;
      const Strip next{matrices[active[following / strips]], following % strips};
      with_matmul(active[item / strips],
                  [&](auto each) { each.multiply_band(0, each.rows, item % strips, next); });
    });
  }
};

inline void experts(const Experts& op, Index rows, Team& team) {
  linear({op.router, op.x, op.logits}, rows, team);
  const Index slots = rows * op.per_token, width = op.downs->width, inner = op.gate_ups->width;
  Routing routing(op.count, slots, *op.gate_ups, *op.downs);
  parallel_for(team, rows, [&](Index row) { routing.choose(op, row); });
  routing.sort(op.count, slots);

  const auto token_of = [&](Index index) {
    return op.x + routing.sorted[index] / op.per_token * width;
  };
  const auto inner_of = [&](Index index) { return routing.inner + index * inner; };
  with_kind(*op.gate_ups, [&]<class Weights>() {
    routing.multiply<Weights>(op.gate_ups, token_of, routing.inner, slots, team);
  });
  with_kind(*op.downs, [&]<class Weights>() {
    routing.multiply<Weights>(op.downs, inner_of, routing.results, slots, team);
  });

  parallel_for(team, rows, [&](Index row) {
    for (Index i = 0; i < width; i += kLanes) {
      Floats sum = {};
      for (Index slot = row * op.per_token; slot < (row + 1) * op.per_token; ++slot)
        sum += routing.shares[slot] * load(routing.results + routing.place[slot] * width + i);
      store(op.out + row * width + i, sum);
    }
  });
}

inline void stacked(const Stacked& op, Index slots, Team& team) {
  const Matrix& like = *op.matrices;
  Routing routing(op.count, slots, like, like);
  for (Index slot = 0; slot < slots; ++slot) routing.chosen[slot] = op.chosen[slot];
  routing.sort(op.count, slots);
  const auto input_of = [&](Index index) {
    return op.x + routing.sorted[index] / op.slots_per_row * like.inputs;
  };
  with_kind(like, [&]<class Weights>() {
    routing.multiply<Weights>(op.matrices, input_of, routing.results, slots, team);
  });
  parallel_for(team, slots, [&](Index slot) {
    __builtin_memcpy(op.out + slot * like.width, routing.results + routing.place[slot] * like.width,
                     like.width * sizeof(float));
  });
}

}  // namespace
}  // namespace headrace
