// The Python boundary. Every shape and page index is checked here, so the kernels need not.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace headrace {

std::byte* workspace(Index bytes) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max(lines.size(), bytes / sizeof(Line) + 1));
  return lines.data()->bytes;
}

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// NumPy has no bfloat16, so its bits arrive as uint16.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, float>, float, std::uint16_t>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

bool has_shape(const auto& matrix, Index rows, Index columns) {
  return Index(matrix.shape(0)) == rows && Index(matrix.shape(1)) == columns;
}

// The sequences of one step, checked once and then used by every layer.
struct Layout {
  std::vector<std::int32_t> pages;
  std::vector<Span> spans;
  Index rows = 0, longest_context = 0, highest_page = 0;

  Layout(const Layout&) = delete;  // spans point into pages
  Layout(Array<const std::int32_t, 1> query_starts, Array<const std::int32_t, 1> context_lengths,
         Array<const std::int32_t, 2> page_tables)
      : pages(page_tables.data(), page_tables.data() + page_tables.size()) {
    const Index sequences = page_tables.shape(0), width = page_tables.shape(1);
    require(Index(context_lengths.size()) == sequences &&
                Index(query_starts.size()) == sequences + 1 && query_starts(0) == 0,
            "query_starts, context_lengths and page_tables disagree");
    for (const Index page : pages) {
      require(page >= 0, "a page index is negative");
      highest_page = std::max(highest_page, page);
    }
    for (Index sequence = 0; sequence < sequences; ++sequence) {
      const Index tokens = query_starts(sequence + 1) - rows, context = context_lengths(sequence);
      require(0 < tokens && tokens <= context, "a sequence has no new tokens, or too many");
      require(context <= width * kBlock, "a context is longer than its page table");
      for (Index done = 0; done < tokens; done += kSpanTokens)
        spans.push_back({rows + done, context - tokens + done, std::min(kSpanTokens, tokens - done),
                         &pages[sequence * width]});
      rows += tokens;
      longest_context = std::max(longest_context, context);
    }
  }
};

template <class T>
void linear(const Kernels& kernels, Array<const float, 2> x, Array<const Stored<T>, 2> panels,
            Array<float, 2> out, bool gated) {
  const Index rows = x.shape(0), depth = x.shape(1), pairs = panels.shape(0) / 2;
  require(depth > 0 && depth % kBlock == 0, "x must be a multiple of 16 wide");
  require(has_shape(panels, 2 * pairs, depth * kBlock), "panels must be in pairs as deep as x");
  require(has_shape(out, rows, pairs * (gated ? kBlock : 2 * kBlock)), "out has the wrong shape");
  if (rows == 0) return;
  kernels.TypedKernels<T>::linear(
      {x.data(), reinterpret_cast<const T*>(panels.data()), out.data(), rows, depth, pairs, gated});
}

template <class T>
void attention(const Kernels& kernels, Array<const float, 2> qkv, Array<const float, 2> rotary,
               Array<Stored<T>, 3> cache, const Layout& layout, Array<float, 2> out) {
  const Index head_dim = rotary.shape(1), kv_heads = cache.shape(1);
  require(0 < head_dim && head_dim <= kMaxHeadDim && head_dim % kBlock == 0,
          "the head size must be a multiple of 16, up to 512");
  const Index heads = out.shape(1) / head_dim;
  require(kv_heads > 0 && heads % kv_heads == 0, "heads must be a multiple of KV heads");
  require(Index(cache.shape(2)) == 2 * head_dim * kBlock, "the cache has the wrong page size");
  require(has_shape(qkv, layout.rows, (heads + 2 * kv_heads) * head_dim), "qkv has the wrong shape");
  require(has_shape(out, layout.rows, heads * head_dim), "out has the wrong shape");
  require(layout.highest_page < Index(cache.shape(0)), "a page index is outside the cache");
  require(layout.longest_context <= Index(rotary.shape(0)), "a position is outside rotary");
  kernels.TypedKernels<T>::attention({qkv.data(), rotary.data(), reinterpret_cast<T*>(cache.data()),
                                      out.data(), layout.spans.data(), Index(layout.spans.size()),
                                      layout.longest_context, heads, kv_heads, head_dim});
}

void norm(const Kernels& kernels, Array<float, 2> residual, Array<const float, 2> update,
          Array<const float, 1> weight, float epsilon, Array<float, 2> out) {
  const Index rows = residual.shape(0), width = residual.shape(1);
  require(width % kBlock == 0, "residual must be a multiple of 16 wide");
  require(Index(weight.size()) == width && has_shape(out, rows, width) &&
              (!update.is_valid() || has_shape(update, rows, width)),
          "update, weight and out must match residual");
  kernels.norm({residual.data(), update.is_valid() ? update.data() : nullptr, weight.data(),
                out.data(), rows, width, epsilon});
}

nb::dict instruction_sets() {
  nb::dict found;
  const auto offer = [&](const char* name, const Kernels& kernels) {
    found[name] = nb::cast(&kernels, nb::rv_policy::reference);
  };
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) offer("avx512_bf16", avx512_bf16);
  if (has_avx512) offer("avx512", avx512);
  if (has_avx2) offer("avx2", avx2);
#endif
  offer("portable", portable);
  return found;
}

// noconvert: a converted copy would be slow as an input, and silently lost as an output.
template <class T>
void bind_typed(nb::class_<Kernels>& kernels) {
  kernels.def("linear", linear<T>, "x"_a.noconvert(), "panels"_a.noconvert(), "out"_a.noconvert(),
              "gated"_a);
  kernels.def("attention", attention<T>, "qkv"_a.noconvert(), "rotary"_a.noconvert(),
              "cache"_a.noconvert(), "layout"_a, "out"_a.noconvert());
}

}  // namespace

NB_MODULE(_cpu_kernels, module) {
  module.def("instruction_sets", instruction_sets, "The kernels this CPU can run, fastest first.");
  nb::class_<Layout>(module, "Layout")
      .def(nb::init<Array<const std::int32_t, 1>, Array<const std::int32_t, 1>,
                    Array<const std::int32_t, 2>>(),
           "query_starts"_a, "context_lengths"_a, "page_tables"_a);
  nb::class_<Kernels> kernels(module, "Kernels");
  bind_typed<bfloat16>(kernels);
  bind_typed<float>(kernels);
  kernels.def("norm", norm, "residual"_a.noconvert(), "update"_a.noconvert().none(),
              "weight"_a.noconvert(), "epsilon"_a, "out"_a.noconvert());
}

}  // namespace headrace
