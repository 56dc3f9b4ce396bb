// The layout of one step's sequences. The layout is validated once, sorted so that sequences with
// shared pages are adjacent, and then used by every layer.
#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "kernels.h"

namespace headrace {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Splits tokens into groups, and each group's contexts into visits. Adjacent tokens that read a
// segment from the same pages share one visit.
class AttentionPlanner {
 public:
  explicit AttentionPlanner(std::vector<Token> tokens) : tokens_(std::move(tokens)) {
    std::vector<Index> shared(tokens_.size());
    for (Index i = 1; i < std::ssize(tokens_); ++i)
      shared[i] = shared_segments(tokens_[i - 1], tokens_[i]);
    for (Index first = 0, end; first < std::ssize(tokens_); first = end) {
      const Index limit = std::min(first + kGroupTokens, std::ssize(tokens_));
      for (end = first + 1; end < limit && shared[end];) ++end;
      add_group(first, end, shared);
    }
  }

  AttentionPlan plan() const {
    return {tokens_.data(), visits_.data(), groups_.data(), std::ssize(visits_),
            std::ssize(groups_)};
  }

 private:
  static Index segments(const Token& token) { return token.last_visible / kSegment + 1; }

  static bool reads(const Token& token, Index segment) {
    return token.first_visible / kSegment <= segment && segment < segments(token);
  }

  static Index shared_segments(const Token& a, const Token& b) {
    if (a.pages == b.pages) return std::min(segments(a), segments(b));
    const Index pages = std::min(a.last_visible, b.last_visible) / kBlock + 1;
    return (std::mismatch(a.pages, a.pages + pages, b.pages).first - a.pages) / kSegmentPages;
  }

  void add_group(Index first, Index end, const std::vector<Index>& shared) {
    const Index first_visit = std::ssize(visits_);
    Index most = 0;
    for (Index i = first; i < end; ++i) most = std::max(most, segments(tokens_[i]));
    for (Index segment = 0; segment < most; ++segment) {
      for (Index i = first; i < end; ++i) {
        if (!reads(tokens_[i], segment)) continue;
        if (i == first || segment >= shared[i] || !reads(tokens_[i - 1], segment))
          visits_.push_back({i, 0, segment, visited_});
        ++visits_.back().tokens, ++visited_;
      }
    }
    groups_.push_back({first, end - first, first_visit, std::ssize(visits_) - first_visit});
  }

  std::vector<Token> tokens_;
  std::vector<Visit> visits_;
  std::vector<Group> groups_;
  Index visited_ = 0;
};

class Layout {
 public:
  using Indices = std::span<const std::int32_t>;

  std::vector<std::int32_t> pages, sampled_rows;
  Index rows = 0, longest_context = 0, highest_page = 0, groups;

  Layout(const Layout&) = delete;  // A copy's tokens would point into the original's `pages`.
  Layout(Indices query_starts, Indices context_lengths, Indices page_tables, Index groups,
         Indices table_starts, Indices wanted, Indices lookahead)
      : pages(page_tables.begin(), page_tables.end()),
        sampled_rows(wanted.begin(), wanted.end()),
        groups(groups) {
    const Index sequences = std::ssize(context_lengths);
    require(groups > 0 && std::ssize(query_starts) == sequences + 1 && query_starts[0] == 0 &&
                std::ssize(table_starts) == sequences + 1 && table_starts[0] == 0 &&
                std::ssize(pages) == groups * table_starts.back(),
            "query_starts, context_lengths and page_tables disagree");
    const auto table_length = [&](Index sequence) {
      return Index{table_starts[sequence + 1]} - table_starts[sequence];
    };
    for (const Index page : pages) {
      require(page >= 0, "a page index is negative");
      highest_page = std::max(highest_page, page);
    }
    for (Index sequence = 0; sequence < sequences; ++sequence) {
      const Index tokens = query_starts[sequence + 1] - rows, context = context_lengths[sequence];
      require(0 < tokens && tokens <= context, "a sequence has no new tokens, or too many");
      require(context <= table_length(sequence) * kBlock,
              "a context is longer than its page table");
      rows += tokens;
      longest_context = std::max(longest_context, context);
    }
    require(lookahead.empty() || std::ssize(lookahead) == rows, "each row must have a lookahead");
    is_sampled_.resize(rows);
    for (const Index row : sampled_rows) {
      require(0 <= row && row < rows, "a sampled row is outside the step");
      is_sampled_[row] = true;
    }

    // Sorting by page table makes sequences with a common prefix adjacent.
    const auto table = [&](Index sequence) {
      return Indices(&pages[table_starts[sequence]], table_length(sequence));
    };
    std::vector<Index> order(sequences);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::ranges::lexicographical_compare, table);
    for (const Index sequence : order) {
      const Index end = query_starts[sequence + 1];
      for (Index row = query_starts[sequence]; row < end; ++row) {
        const Index position = context_lengths[sequence] - (end - row);
        const Index ahead = lookahead.empty() ? 0 : lookahead[row];
        require(0 <= ahead && row + ahead < end, "a row looks past its sequence");
        tokens_.push_back({row, position, 0, position + ahead, table(sequence).data()});
      }
    }
  }

  // Returns the plan for a group of layers, in which a token sees the last `window` tokens, or all
  // if that is 0. With `sampled_only`, the plan covers only the rows whose logits are needed.
  AttentionPlan plan(Index group, Index window, bool sampled_only) {
    if (!planners_.contains({group, window, sampled_only})) {
      std::vector<Token> tokens;
      for (Token token : tokens_) {
        token.pages += group * std::ssize(pages) / groups;
        if (window) token.first_visible = std::max<Index>(0, token.position + 1 - window);
        if (!sampled_only || is_sampled_[token.row]) tokens.push_back(token);
      }
      planners_.try_emplace({group, window, sampled_only}, std::move(tokens));
    }
    return planners_.at({group, window, sampled_only}).plan();
  }

 private:
  std::vector<Token> tokens_;
  std::vector<bool> is_sampled_;
  std::map<std::tuple<Index, Index, bool>, AttentionPlanner> planners_;
};

}  // namespace headrace
