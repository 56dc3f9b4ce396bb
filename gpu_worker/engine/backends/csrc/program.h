// A program is a list of kernel calls over fixed buffers, which runs in one call from Python.
//
// Adjacent operations are fused as they are added. Fusion relies on a rule that the decoder
// follows: only the next operation reads the result of a matmul, a norm or an attention.
#pragma once

#include <bit>
#include <optional>
#include <variant>

#include "layout.h"
#include "team.h"

namespace headrace {

// An embedding lookup, which copies the matrix's column ids[row] to out[row].
struct Lookup {
  Matrix matrix;
  const std::int32_t* ids;
  float* out;

  float weight(Index column, Index depth) const {
    const Index panel = column / kBlock * matrix.depth * kBlock, lane = column % kBlock;
    const Index at = panel + (depth / 2 * kBlock + lane) * 2 + depth % 2;
    if (matrix.format == Format::float32)
      return static_cast<const float*>(matrix.panels)[panel + depth * kBlock + lane];
    if (matrix.format == Format::int8)
      return static_cast<const std::int8_t*>(matrix.panels)[at] * matrix.scales[column];
    const std::int16_t bits = static_cast<const std::int16_t*>(matrix.panels)[at];
    return matrix.format == Format::int16 ? bits * matrix.scales[column]
                                          : std::bit_cast<float>(std::uint32_t(bits) << 16);
  }
};

// Copies the sampled rows of x to out. All later operations run on only that many rows.
struct Select {
  const float* x;
  float* out;
  Index width, source_rows;
};

struct Attend : Attention {
  Index pages, positions, group, window;
  bool sampled_only = false;
  AttentionPlan appending = {}, attending = {};  // Program::run sets both plans for each step.
};

class Program {
 public:
  using Operation =
      std::variant<Lookup, Linear, Experts, Stacked, GatedDelta, Norm, GroupedNorm, Attend, Select>;

  explicit Program(const Kernels& kernels) : kernels_(kernels) {}

  Index size() const { return std::ssize(nodes_); }

  // `capacity` is the number of rows that the operation's buffers hold.
  void add(Operation operation, Index capacity) {
    if (!nodes_.empty()) {
      Node& last = nodes_.back();
      const auto fuse_both = [](auto& earlier, auto& later) { return fuse(earlier, later); };
      if (std::visit(fuse_both, last.operation, operation)) nodes_.pop_back();
    }
    if (const Linear* matmul = std::get_if<Linear>(&operation)) {
      if (last_matmul_) std::get<Linear>(nodes_[*last_matmul_].operation).upcoming = matmul->matrix;
      last_matmul_ = size();
    }
    nodes_.push_back({operation, capacity});
  }

  void run(Index rows, Layout* layout, Index threads) {
    for (Node& node : nodes_) {
      if (std::holds_alternative<Select>(node.operation) && layout)
        rows = std::ssize(layout->sampled_rows);
      require(0 <= rows && rows <= node.capacity, "a buffer has too few rows");
      std::visit([&](const auto& op) { check(op, rows, layout); }, node.operation);
      node.rows = rows;
      if (Attend* attend = std::get_if<Attend>(&node.operation)) {
        attend->appending = layout->plan(attend->group, attend->window, false);
        attend->attending = layout->plan(attend->group, attend->window, attend->sampled_only);
      }
    }
    Team& team = Team::of_size(threads);
    for (const Node& node : nodes_)
      if (node.rows)
        std::visit([&](const auto& op) { compute(op, node.rows, layout, team); }, node.operation);
  }

 private:
  struct Node {
    Operation operation;
    Index capacity, rows = 0;
  };

  // Each overload fuses two adjacent operations, and returns whether the first can be dropped.
  static bool fuse(auto&, auto&) { return false; }

  static bool fuse(Linear& matmul, Norm& norm) {
    if (matmul.out == norm.update && matmul.x != norm.residual &&
        matmul.matrix->width == norm.width)
      matmul.out = norm.residual, matmul.accumulates = true, norm.update = nullptr;
    return false;
  }

  static bool fuse(Norm& norm, Linear& matmul) {
    if (norm.out != matmul.x || norm.update || norm.width != matmul.matrix->inputs) return false;
    matmul.x = norm.residual, matmul.norm = norm.norm;
    return true;
  }

  static bool fuse(Attend& attention, Select& select) {
    attention.sampled_only = attention.out == select.x;
    return false;
  }

  static void check(const auto&, Index, const Layout*) {}

  static void check(const Lookup& op, Index rows, const Layout*) {
    for (const Index id : std::span(op.ids, rows))
      require(0 <= id && id < op.matrix.width, "an id is outside the table");
  }

  void check(const Linear& op, Index, const Layout*) const { check(*op.matrix); }

  void check(const Experts& op, Index, const Layout*) const {
    check(*op.router), check(*op.gate_ups), check(*op.downs);
  }

  void check(const Stacked& op, Index slots, const Layout*) const {
    check(*op.matrices);
    for (const Index expert : std::span(op.chosen, slots))
      require(0 <= expert && expert < op.count, "a chosen matrix is outside the stack");
  }

  static void check(const GatedDelta& op, Index rows, const Layout*) {
    require(op.query_starts[op.sequences] == rows, "x has the wrong shape for the sequences");
  }

  void check(const Matrix& matrix) const {
    require(matrix.format != Format::w8a8 || kernels_.multiplies_bytes,
            "these kernels cannot multiply bytes");
  }

  static void check(const Select& op, Index, const Layout* layout) {
    require(layout && layout->rows <= op.source_rows, "x has fewer rows than the layout");
  }

  static void check(const Attend& op, Index rows, const Layout* layout) {
    require(layout && layout->rows == rows, "qkv has the wrong shape for the layout");
    require(op.group < layout->groups, "the layer's group has no page tables");
    require(layout->highest_page < op.pages, "a page index is outside the cache");
    require(!op.rotary || layout->longest_context <= op.positions, "a position is outside rotary");
  }

  void compute(const Linear& op, Index rows, const Layout*, Team& team) const {
    kernels_.linear(op, rows, team);
  }

  void compute(const Experts& op, Index rows, const Layout*, Team& team) const {
    kernels_.experts(op, rows, team);
  }

  void compute(const Stacked& op, Index rows, const Layout*, Team& team) const {
    kernels_.stacked(op, rows, team);
  }

  void compute(const GatedDelta& op, Index rows, const Layout*, Team& team) const {
    kernels_.gated_delta(op, rows, team);
  }

  void compute(const Norm& op, Index rows, const Layout*, Team& team) const {
    kernels_.norm(op, rows, team);
  }

  void compute(const GroupedNorm& op, Index rows, const Layout*, Team& team) const {
    kernels_.grouped_norm(op, rows, team);
  }

  void compute(const Attend& op, Index, const Layout*, Team& team) const {
    kernels_.attention(op, op.appending, op.attending, team);
  }

  void compute(const Lookup& op, Index rows, const Layout*, Team& team) const {
    parallel_for(team, rows, [&](Index row) {
      for (Index depth = 0; depth < op.matrix.depth; ++depth)
        op.out[row * op.matrix.depth + depth] = op.weight(op.ids[row], depth);
    });
  }

  void compute(const Select& op, Index rows, const Layout* layout, Team& team) const {
    parallel_for(team, rows, [&](Index row) {
      std::copy_n(op.x + layout->sampled_rows[row] * op.width, op.width, op.out + row * op.width);
    });
  }

  const Kernels& kernels_;
  std::vector<Node> nodes_;
  std::optional<Index> last_matmul_;
};

}  // namespace headrace
