// The Python bindings. Shapes are checked here and indices in Program::run, so the kernels need no
// checks of their own.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace headrace {

std::byte* workspace(Workspace which, Index bytes) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  thread_local std::vector<Line> spaces[3];
  std::vector<Line>& lines = spaces[int(which)];
  if (const std::size_t needed = bytes / sizeof(Line) + 1; needed > lines.size())
    lines = std::vector<Line>(needed);
  return lines.data()->bytes;
}

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
template <int Dimensions>
using Stored = nb::ndarray<nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Input = Array<const float, 2>;
using Output = Array<float, 2>;
using Indices = Array<const std::int32_t, 1>;

bool has_shape(const auto& matrix, Index rows, Index columns) {
  return Index(matrix.shape(0)) == rows && Index(matrix.shape(1)) == columns;
}

// NumPy has no bfloat16, so bfloat16 arrays arrive as uint16.
Format format_of(const auto& array) {
  if (array.dtype() == nb::dtype<float>()) return Format::float32;
  if (array.dtype() == nb::dtype<std::uint16_t>()) return Format::bfloat16;
  if (array.dtype() == nb::dtype<std::int16_t>()) return Format::int16;
  if (array.dtype() == nb::dtype<std::uint8_t>()) return Format::w8a8;
  require(array.dtype() == nb::dtype<std::int8_t>(), "no kernel reads this dtype");
  return Format::int8;
}

Matrix checked_matrix(Format format, const auto& panels, Index depth, Array<const float, 1> scales,
                      Index width, Gate gate, Array<const float, 1> biases) {
  const Index strips = panels.shape(0) / 2, columns = gate == Gate::none ? kStrip : kBlock;
  require(0 < depth && depth <= kMaxDepth && depth % kBlock == 0,
          "the depth must be a multiple of 16");
  require(panels.shape(0) % 2 == 0 && panels.shape(1) % kBlock == 0, "panels must be in pairs");
  require(Index(scales.size()) == strips * kStrip, "each column must have a scale");
  require(width > 0 && (width + columns - 1) / columns == strips, "the width does not fit");
  require(!biases.is_valid() || (biases.size() == scales.size() && gate == Gate::none),
          "biases must match the columns, of a matrix with no gate");
  return {format, panels.data(), scales.data(), biases.is_valid() ? biases.data() : nullptr,
          depth, strips, width, Index(2 * panels.itemsize() * panels.shape(1)), gate};
}

void new_matrix(Matrix* self, Stored<2> panels, Array<const float, 1> scales, Index width,
                Gate gate, Array<const float, 1> biases) {
  const Index depth = panels.shape(1) / kBlock;
  new (self) Matrix(checked_matrix(format_of(panels), panels, depth, scales, width, gate, biases));
}

Matrix quantized_matrix(Array<const std::int32_t, 2> words, ValueType type, Stored<2> group_scales,
                        Array<const std::int8_t, 2> zeros, Index group_size, Indices order,
                        Index inputs, Format format, Array<const float, 1> scales, Index width,
                        Gate gate, Array<const float, 1> biases) {
  const bool is_4_bit = type == ValueType::int4 || type == ValueType::fp4;
  const Index depth = words.shape(1) / kBlock * (is_4_bit ? 8 : 4);
  Matrix matrix = checked_matrix(format, words, depth, scales, width, gate, biases);
  require(group_size > 0 && group_size % kBlock == 0, "a group must be a multiple of 16 deep");
  require(format != Format::int16 || type != ValueType::int8 || group_size <= kMaxInt8Group,
          "a group of 8-bit weights is too deep for its sum to fit 32 bits");
  const Index panels = words.shape(0), per_panel = (depth + group_size - 1) / group_size * kBlock;
  require(has_shape(group_scales, panels, per_panel) &&
              (!zeros.is_valid() || has_shape(zeros, panels, per_panel)),
          "each group must have a scale, and a zero point if any has");
  require(inputs % kBlock == 0 && (order.is_valid() ? Index(order.size()) : inputs) == depth,
          "each depth must have an input");
  for (Index i = 0; order.is_valid() && i < depth; ++i)
    require(0 <= order(i) && order(i) < inputs, "the order is outside the inputs");
  const nb::dlpack::dtype half{std::uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  ScaleType scale_type = ScaleType::float16;
  if (group_scales.dtype() != half) {
    const Format stored = format_of(group_scales);
    require(stored == Format::float32 || stored == Format::bfloat16, "scales must be floats");
    scale_type = stored == Format::float32 ? ScaleType::float32 : ScaleType::bfloat16;
  }
  matrix.inputs = inputs;
  matrix.packing = {type, scale_type, group_scales.data(),
                    zeros.is_valid() ? zeros.data() : nullptr, group_size,
                    order.is_valid() ? order.data() : nullptr};
  return matrix;
}

struct ExpertMatrices {
  Matrix router;
  std::vector<Matrix> gate_ups, downs;
  Index per_token;
  bool normalizes;
};

bool are_alike(const std::vector<Matrix>& all, Index inputs, Index width) {
  return std::ranges::all_of(all, [&](const Matrix& each) {
    return each.format == all[0].format && each.depth == all[0].depth &&
           each.packing.value_type == all[0].packing.value_type && each.strips == all[0].strips &&
           each.inputs == inputs && each.width == width;
  });
}

struct MatrixStack {
  std::vector<Matrix> matrices;
};

void new_stack(MatrixStack* self, std::vector<Matrix> matrices) {
  require(!matrices.empty() && are_alike(matrices, matrices[0].inputs, matrices[0].width),
          "the matrices must have the same shape and format");
  new (self) MatrixStack{std::move(matrices)};
}

void new_experts(ExpertMatrices* self, const Matrix& router, std::vector<Matrix> gate_ups,
                 std::vector<Matrix> downs, Index per_token, bool normalizes) {
  require(std::ssize(gate_ups) == router.width && std::ssize(downs) == router.width &&
              0 < per_token && per_token <= router.width && router.gate == Gate::none,
          "the router must have an output for each expert");
  const Index hidden = router.inputs, inner = gate_ups[0].width;
  require(are_alike(gate_ups, hidden, inner) && are_alike(downs, inner, hidden),
          "the experts' matrices must have the same shapes and formats");
  new (self) ExpertMatrices{router, std::move(gate_ups), std::move(downs), per_token, normalizes};
}

void new_layout(Layout* self, Indices query_starts, Indices context_lengths,
                Array<const std::int32_t, 2> page_tables, Indices table_starts,
                Indices sampled_rows, Indices lookahead) {
  const auto span = [](const auto& array) { return std::span(array.data(), array.size()); };
  new (self) Layout(span(query_starts), span(context_lengths), span(page_tables),
                    page_tables.shape(0), span(table_starts), span(sampled_rows),
                    lookahead.is_valid() ? span(lookahead) : Layout::Indices());
}

void lookup(Program& program, const Matrix& matrix, Indices ids, Output out) {
  require(matrix.packing.value_type == ValueType::none && matrix.format != Format::w8a8,
          "this matrix has no lookups");
  require(has_shape(out, ids.size(), matrix.depth), "out has the wrong shape");
  program.add(Lookup{matrix, ids.data(), out.data()}, ids.size());
}

void linear(Program& program, const Matrix& matrix, Input x, Output out) {
  require(Index(x.shape(1)) == matrix.inputs, "x has the wrong shape");
  require(has_shape(out, x.shape(0), matrix.width), "out has the wrong shape");
  program.add(Linear{&matrix, x.data(), out.data()}, x.shape(0));
}

void experts(Program& program, const ExpertMatrices& layer, Input x, Output logits, Output out) {
  const Index rows = x.shape(0), count = layer.router.width, width = layer.router.inputs;
  require(has_shape(x, rows, width) && has_shape(logits, rows, count) &&
              has_shape(out, rows, width),
          "x, logits and out must match the router");
  program.add(Experts{&layer.router, layer.gate_ups.data(), layer.downs.data(), count,
                      layer.per_token, layer.normalizes, x.data(), logits.data(), out.data()},
              rows);
}

void stacked(Program& program, const MatrixStack& stack, Input x,
             Array<const std::int64_t, 1> chosen, Output out) {
  const Index rows = x.shape(0), slots = chosen.size();
  require(rows > 0 && slots % rows == 0 && Index(x.shape(1)) == stack.matrices[0].inputs &&
              has_shape(out, slots, stack.matrices[0].width),
          "x, chosen and out must match the matrices");
  program.add(Stacked{stack.matrices.data(), std::ssize(stack.matrices), slots / rows, x.data(),
                      chosen.data(), out.data()},
              slots);
}

void gated_delta(Program& program, Input x, Input weights, Input decays, Input rates,
                 Array<float, 3> histories, Array<float, 4> states, Indices query_starts,
                 Indices slots, Output out) {
  const Index rows = x.shape(0), channels = x.shape(1), taps = weights.shape(0);
  const Index heads = states.shape(1), key_dim = states.shape(2), value_dim = states.shape(3);
  require(key_dim > 0 && key_dim % kBlock == 0 && value_dim % kBlock == 0,
          "the heads must be multiples of 16 wide");
  const Index key_heads = (channels - heads * value_dim) / (2 * key_dim), sequences = slots.size();
  const GatedDelta op{x.data(), weights.data(), decays.data(), rates.data(), histories.data(),
                      states.data(), out.data(), query_starts.data(), slots.data(),
                      sequences, taps, key_heads, heads, key_dim, value_dim};
  require(key_heads > 0 && heads % key_heads == 0 && op.channels() == channels &&
              has_shape(weights, taps, channels) && has_shape(decays, rows, heads) &&
              has_shape(rates, rows, heads) && has_shape(out, rows, heads * value_dim) &&
              has_shape(histories, states.shape(0), taps - 1) &&
              Index(histories.shape(2)) == channels,
          "the inputs must match the states");
  require(Index(query_starts.size()) == sequences + 1 && query_starts(0) == 0,
          "each sequence must have a slot");
  for (Index i = 0; i < sequences; ++i)
    require(query_starts(i) < query_starts(i + 1) && 0 <= slots(i) &&
                slots(i) < Index(states.shape(0)),
            "a sequence has no rows, or its slot is outside the states");
  program.add(op, rows);
}

void norm(Program& program, Output residual, Input update, Array<const float, 1> weight,
          float epsilon, Output out) {
  const Index rows = residual.shape(0), width = residual.shape(1);
  require(width % kBlock == 0, "residual must be a multiple of 16 wide");
  require(Index(weight.size()) == width && has_shape(out, rows, width) &&
              (!update.is_valid() || has_shape(update, rows, width)),
          "update, weight and out must match residual");
  const float* addend = update.is_valid() ? update.data() : nullptr;
  program.add(Norm{residual.data(), addend, out.data(), width, {weight.data(), epsilon}}, rows);
}

void grouped_norm(Program& program, Input x, Input weight, float epsilon, Output out) {
  const Index rows = x.shape(0), width = x.shape(1);
  const Index groups = weight.shape(0), size = weight.shape(1);
  require(size > 0 && size % kBlock == 0, "a group must be a multiple of 16 wide");
  require(groups * size <= width && has_shape(out, rows, width), "weight and out must match x");
  const RmsNorm norm{weight.data(), epsilon};
  program.add(GroupedNorm{x.data(), out.data(), width, groups, size, norm}, rows);
}

void attention(Program& program, Input qkv, Input rotary, Stored<3> cache, Output out,
               Index group, Index window, float softcap, Array<const float, 1> sinks) {
  require(group >= 0 && window >= 0, "the group or the window is negative");
  const Format format = format_of(cache);
  const Index rows = qkv.shape(0), kv_heads = cache.shape(1);
  const Index head = cache.shape(2) / (2 * kBlock);
  const Index head_dim = head - (format == Format::int8 ? sizeof(float) : 0);
  require(0 < head_dim && head_dim <= kMaxHeadDim && head_dim % kBlock == 0,
          "the head size must be a multiple of 16, up to 512");
  const Index heads = out.shape(1) / head_dim;
  require(format != Format::int16 && format != Format::w8a8, "the cache must hold floats or int8");
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0,
          "heads must be a multiple of KV heads");
  require(Index(cache.shape(2)) == 2 * head * kBlock &&
              (!rotary.is_valid() || Index(rotary.shape(1)) == head_dim),
          "the cache has the wrong page size");
  require(!sinks.is_valid() || Index(sinks.size()) == heads, "each head must have a sink");
  require(has_shape(qkv, rows, (heads + 2 * kv_heads) * head_dim), "qkv has the wrong shape");
  require(has_shape(out, rows, heads * head_dim), "out has the wrong shape");
  const Attention op{format, qkv.data(), rotary.data(), cache.data(), out.data(),
                     heads, kv_heads, head_dim, softcap, sinks.data()};
  const Index positions = rotary.is_valid() ? rotary.shape(0) : 0;
  program.add(Attend{op, Index(cache.shape(0)), positions, group, window}, rows);
}

void select(Program& program, Input x, Output out) {
  require(x.shape(1) == out.shape(1), "out has the wrong shape");
  program.add(Select{x.data(), out.data(), Index(x.shape(1)), Index(x.shape(0))}, out.shape(0));
}

void sample(const Kernels& kernels, Input logits, Input settings, Array<std::int64_t, 1> tokens,
            Index threads) {
  const Index rows = logits.shape(0), count = logits.shape(1);
  require(count > 0 && has_shape(settings, rows, 5) && Index(tokens.size()) == rows,
          "settings and tokens must match logits");
  parallel_for(Team::of_size(threads), rows, [&](Index row) {
    const float* s = &settings(row, 0);
    tokens(row) = kernels.sample(&logits(row, 0), count, {s[0], s[1], s[2], s[3], s[4]});
  });
}

// This follows `penalize` in torch_kernels.py to the last bit. It is compiled for the baseline
// instruction set, so no multiplication is fused with an addition.
void penalize(Output logits, Array<const std::int32_t, 2> counts, Array<const double, 2> table,
              Index threads) {
  const Index count = logits.shape(1), entries = table.shape(0);
  require(Index(counts.shape(1)) == count && table.shape(1) == 5, "counts must match logits");
  for (Index i = 0; i < entries; ++i)
    require(0 <= table(i, 0) && table(i, 0) < logits.shape(0) && 0 <= table(i, 1) &&
                table(i, 1) < counts.shape(0),
            "a row is outside the logits or the counts");
  parallel_for(Team::of_size(threads), entries, [&](Index i) {
    float *row = &logits(Index(table(i, 0)), 0), repetition = table(i, 2);
    const std::int32_t* seen = &counts(Index(table(i, 1)), 0);
    for (Index token = 0; token < count; ++token) {
      if (!seen[token]) continue;
      row[token] = row[token] > 0 ? row[token] / repetition : row[token] * repetition;
      // Each occurrence in the answer adds 2 to a count, which is IN_ANSWER in sampler.py.
      if (const int times = seen[token] / 2) row[token] -= float(table(i, 3) + times * table(i, 4));
    }
  });
}

void fill_panels(const Kernels& kernels, const Matrix& matrix, Stored<2> weights, Index first,
                 Index threads) {
  const Format format = format_of(weights);
  require(format <= Format::bfloat16 && matrix.format <= Format::int16 &&
              matrix.packing.value_type == ValueType::none,
          "the weights must be floats, and the matrix must be dense");
  const Index end = first + weights.shape(0);
  require(0 <= first && first % kBlock == 0, "the first column must start a panel");
  require(end <= matrix.strips * kStrip && Index(weights.shape(1)) == matrix.depth,
          "the weights have the wrong shape");
  kernels.fill_panels(matrix, format, weights.data(), first, end, Team::of_size(threads));
}

double saturate(const Kernels& kernels, const Matrix& matrix, Index rounds, Index threads) {
  std::atomic<double> operations = 0;
  parallel_for(Team::of_size(threads), 64 * threads,
               [&](Index) { operations += kernels.saturate(matrix, rounds); });
  return operations;
}

#ifdef __x86_64__
// Linux lets a process use the AMX registers only after the process asks for permission. The
// constants are spelled out because older kernel headers lack them.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

bool is_zen_5_or_later() {
  unsigned version, unused;
  __cpuid(1, version, unused, unused, unused);
  const unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
  return __builtin_cpu_is("amd") && family >= 0x1a;
}
#endif

nb::dict instruction_sets() {
  nb::dict found;
  const auto add_set = [&](const char* name, const Kernels& kernels) {
    found[name] = nb::cast(&kernels, nb::rv_policy::reference);
  };
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
  const bool has_amx = __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8");
  if (has_bf16 && has_amx && may_use_amx()) add_set("amx", amx);
  // A set keeps the place at which it was first added. Outside AMX, Intel's cores multiply int16
  // much faster than bfloat16.
  if (has_vnni && __builtin_cpu_is("intel")) add_set("avx512_vnni", avx512_vnni);
  if (has_bf16 && is_zen_5_or_later()) add_set("avx512_winograd", avx512_winograd);
  if (has_bf16) add_set("avx512_bf16", avx512_bf16), add_set("avx512_winograd", avx512_winograd);
  if (has_vnni) add_set("avx512_vnni", avx512_vnni);
  if (has_avx512) add_set("avx512", avx512);
  if (has_avx2 && __builtin_cpu_supports("avxvnni")) add_set("avx2_vnni", avx2_vnni);
  if (has_avx2) add_set("avx2", avx2);
#endif
  add_set("portable", portable);
  return found;
}

// Declares an argument that nanobind must not convert. Converting makes a copy, which is slow for
// an input and silently loses the results for an output.
auto exact(const char* name) { return nb::arg(name).noconvert(); }

// Keeps argument N alive as long as `self`, which stores a raw pointer into that argument.
template <std::size_t N>
using Keeps = nb::keep_alive<1, N + 1>;
template <std::size_t N>
using ResultKeeps = nb::keep_alive<0, N>;

}  // namespace

NB_MODULE(_cpu_kernels, module) {
  module.attr("COLUMN_LENGTH") = kColumnLength;
  module.attr("MAX_INT16_WEIGHT") = kMaxInt16Weight;
  module.def("instruction_sets", instruction_sets, "The kernels this CPU can run, fastest first.");
  module.def("rest_threads", [](Index threads) { Team::of_size(threads).rest(); }, "threads"_a);
  nb::enum_<Gate>(module, "Gate")
      .value("none", Gate::none)
      .value("silu", Gate::silu)
      .value("gelu", Gate::gelu);
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("bfloat16", Format::bfloat16)
      .value("int16", Format::int16);
  nb::enum_<ValueType>(module, "ValueType")
      .value("int4", ValueType::int4)
      .value("int8", ValueType::int8)
      .value("fp8", ValueType::fp8)
      .value("fp4", ValueType::fp4);
  module.def("penalize", penalize, exact("logits"), exact("counts"), exact("penalties"),
             "threads"_a);
  nb::class_<Matrix>(module, "Matrix")
      .def_rw("activation", &Matrix::activation)
      .def_static("quantized", quantized_matrix, exact("words"), "value_type"_a,
                  exact("group_scales"), exact("zeros").none(), "group_size"_a,
                  exact("order").none(), "inputs"_a, "format"_a, exact("scales"), "width"_a,
                  "gate"_a, exact("biases").none(), ResultKeeps<1>(), ResultKeeps<3>(),
                  ResultKeeps<4>(), ResultKeeps<6>(), ResultKeeps<9>(), ResultKeeps<12>())
      .def("__init__", new_matrix, exact("panels"), exact("scales"), "width"_a, "gate"_a,
           exact("biases").none() = nb::none(), Keeps<1>(), Keeps<2>(), Keeps<5>());
  nb::class_<ExpertMatrices>(module, "ExpertMatrices")
      .def("__init__", new_experts, "router"_a, "gate_ups"_a, "downs"_a, "per_token"_a,
           "normalizes"_a, Keeps<1>(), Keeps<2>(), Keeps<3>());
  nb::class_<MatrixStack>(module, "MatrixStack")
      .def("__init__", new_stack, "matrices"_a, Keeps<1>());
  nb::class_<Layout>(module, "Layout")
      .def("__init__", new_layout, "query_starts"_a, "context_lengths"_a, "page_tables"_a,
           "table_starts"_a, "sampled_rows"_a, "lookahead"_a.none() = nb::none())
      .def_prop_ro("visits", [](Layout& self) { return self.plan(0, 0, false).visit_count; });
  nb::class_<Kernels>(module, "Kernels")
      .def_prop_ro("prefers_int16",
                   [](const Kernels& self) { return self.best_16_bits == Format::int16; })
      .def_ro("multiplies_bytes", &Kernels::multiplies_bytes)
      .def("sample", sample, exact("logits"), exact("settings"), exact("tokens"), "threads"_a = 1)
      .def("fill_panels", fill_panels, "matrix"_a, exact("weights"), "first"_a, "threads"_a)
      .def("saturate", saturate, "matrix"_a, "rounds"_a, "threads"_a);
  nb::class_<Program>(module, "Program")
      .def(nb::init<const Kernels&>(), "kernels"_a)
      .def("__len__", &Program::size)
      .def("lookup", lookup, "matrix"_a, exact("ids"), exact("out"), Keeps<1>(), Keeps<2>(),
           Keeps<3>())
      .def("linear", linear, "matrix"_a, exact("x"), exact("out"), Keeps<1>(), Keeps<2>(),
           Keeps<3>())
      .def("experts", experts, "matrices"_a, exact("x"), exact("logits"), exact("out"), Keeps<1>(),
           Keeps<2>(), Keeps<3>(), Keeps<4>())
      .def("stacked", stacked, "stack"_a, exact("x"), exact("chosen"), exact("out"), Keeps<1>(),
           Keeps<2>(), Keeps<3>(), Keeps<4>())
      .def("gated_delta", gated_delta, exact("x"), exact("weights"), exact("decays"),
           exact("rates"), exact("histories"), exact("states"), exact("query_starts"),
           exact("slots"), exact("out"), Keeps<1>(), Keeps<2>(), Keeps<3>(), Keeps<4>(), Keeps<5>(),
           Keeps<6>(), Keeps<7>(), Keeps<8>(), Keeps<9>())
      .def("norm", norm, exact("residual"), exact("update").none(), exact("weight"), "epsilon"_a,
           exact("out"), Keeps<1>(), Keeps<2>(), Keeps<3>(), Keeps<5>())
      .def("grouped_norm", grouped_norm, exact("x"), exact("weight"), "epsilon"_a, exact("out"),
           Keeps<1>(), Keeps<2>(), Keeps<4>())
      .def("attention", attention, exact("qkv"), exact("rotary").none(), exact("cache"),
           exact("out"), "group"_a = 0, "window"_a = 0, "softcap"_a = 0,
           exact("sinks").none() = nb::none(), Keeps<1>(), Keeps<2>(), Keeps<3>(), Keeps<4>(),
           Keeps<8>())
      .def("select", select, exact("x"), exact("out"), Keeps<1>(), Keeps<2>())
      .def("run", &Program::run, "rows"_a, "layout"_a.none(), "threads"_a = 1);
}

}  // namespace headrace
