// Producers, fused layers, experts and the decoder. Each call returns 0, or the bytes of workspace that it
// needs on a GPU and did not get.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "formats/elements.h"
#include "formats/transform.h"
#include "module.h"
#include "nybble/decoder.h"
#include "nybble/experts.h"
#include "ops/buffer.h"
#include "support/fail.h"

namespace nybble::python {
namespace {

using Maybe = std::optional<nb::handle>;
using MaybeTransform = std::optional<std::tuple<nb::handle, TransformTuple>>;
using MaybeNorm = std::optional<std::tuple<nb::handle, float, std::string>>;
using ProjectionTuple = std::tuple<nb::handle, std::optional<ShapeTuple>, int, Maybe, Rounding,
                                   MaybeTransform, Maybe, Maybe, MaybeTransform>;
using Parts = std::vector<ProjectionTuple>;
using BlockTuple =
    std::tuple<MaybeNorm, Parts, MaybeNorm, MaybeNorm, ProjectionTuple, MaybeNorm, ProjectionTuple,
               ProjectionTuple, ProjectionTuple, int64_t, nb::handle, nb::handle>;
using AttentionTuple = std::tuple<int, int, int, int, int, nb::handle, nb::handle, bool>;
using StackTuple = std::tuple<nb::handle, ShapeTuple, int, Maybe>;
using GatingTuple = std::tuple<std::string_view, float, float, float>;
using PromptTuple = std::tuple<nb::handle, nb::handle, nb::callable>;

template <class Enum>
Enum one_of(std::initializer_list<std::string_view> names, std::string_view text) {
  const auto* found = std::ranges::find(names, text);
  if (found == names.end()) fail("expected one of {}; found '{}'", fmt::join(names, ", "), text);
  return static_cast<Enum>(found - names.begin());
}

/// Reads the operands of one call, which must all be where its input is.
class Operands {
 public:
  explicit Operands(nb::handle x) : input_(x, "the input", true) {}

  Matrix x() const { return input_.matrix(); }
  Device device() const { return input_.device(); }

  MutableMatrix matrix(const Maybe& tensor, const char* role) const {
    if (!tensor) return {};
    const TensorView view(*tensor, role, true);
    view.expect_device_of(input_);
    return view.matrix();
  }

  template <class T = std::byte>
  T* array(nb::handle tensor, const char* role, int64_t count) const {
    return static_cast<T*>(bytes_beside(input_, tensor, role, count * sizeof(T)));
  }

  Transform transform(const MaybeTransform& given) const {
    if (!given) return {};
    const auto [cols, block, has_matrix, layers] = std::get<1>(*given);
    Transform transform{nullptr, cols, block, has_matrix, layers};
    transform.data = array(std::get<0>(*given), "the transform", TransformLayout(transform).bytes());
    return transform;
  }

  Norm norm(const MaybeNorm& given) const {
    if (!given) return {};
    const auto& [weight, epsilon, style] = *given;
    return {matrix(weight, "the norm's weight"), epsilon,
            one_of<NormStyle>({"llama", "torch", "gemma"}, style)};
  }

  Projection projection(const ProjectionTuple& tuple) const {
    const auto& [weight, shape, spread, bias, rounding, before, down, up, after] = tuple;
    Projection part{.bias = matrix(bias, "the bias"),
                    .activations = options_of(rounding),
                    .transform = transform(before),
                    .down = matrix(down, "the correction"),
                    .up = matrix(up, "the correction"),
                    .output_transform = transform(after)};
    if (shape) {
      part.weight = {shape_of(*shape),
                     bytes_beside(input_, weight, "the weight", weight_sizes(shape_of(*shape)).packed),
                     spread};
    } else {
      part.dense = matrix(weight, "the weight");
    }
    return part;
  }

  std::vector<Projection> projections(const Parts& parts) const {
    std::vector<Projection> result;
    result.reserve(parts.size());
    for (const ProjectionTuple& part : parts) result.push_back(projection(part));
    return result;
  }

  ExpertStack stack(const StackTuple& tuple, int64_t experts) const {
    const auto& [packed, shape, spread, bias] = tuple;
    const auto bytes = static_cast<int64_t>(weight_sizes(shape_of(shape)).packed);
    return {{shape_of(shape), array(packed, "the experts", experts * bytes), spread},
            matrix(bias, "the bias")};
  }

  template <class Args, class Operation>
  size_t run(Operation operation, const Args& args, const Maybe& workspace) const {
    const size_t bytes = workspace_bytes(args);
    if (bytes > 0 && args.device.is_cuda() && !workspace) return bytes;
    const Buffer own(workspace ? 0 : bytes, Device::cpu());
    std::byte* memory =
        workspace ? array(*workspace, "the workspace", static_cast<int64_t>(bytes)) : own.data();
    const nb::gil_scoped_release released;
    operation(args, {memory, bytes});
    return 0;
  }

 private:
  TensorView input_;
};

size_t run_produce(std::string_view kind, nb::handle x, const Maybe& other, const MaybeNorm& norm,
                   const Maybe& sum, const MaybeTransform& transform, const Maybe& y,
                   const Rounding& rounding, const Maybe& quantized, const Maybe& workspace) {
  const Operands in(x);
  ProduceArgs args{
      in.x(),
      {one_of<ProducerKind>({"none", "add", "rms_norm", "silu_product", "sigmoid_gate", "gated_norm"}, kind),
       in.matrix(other, "the second input"), in.norm(norm), in.matrix(sum, "the sum")},
      in.transform(transform),
      in.matrix(y, "the output"),
      options_of(rounding),
      nullptr,
      in.device(),
      batch_invariant};
  if (quantized) {
    const size_t bytes = quantized_input_bytes(args.x, args.activations.mode, args.device);
    args.quantized = in.array(*quantized, "the quantised input", static_cast<int64_t>(bytes));
  }
  return in.run(produce, args, workspace);
}

size_t run_fused(nb::handle x, const Parts& tuples, nb::handle y, bool swiglu, const Maybe& residual,
                 const MaybeNorm& norm, const Maybe& workspace) {
  const Operands in(x);
  const std::vector<Projection> parts = in.projections(tuples);
  const Producer producer{norm ? ProducerKind::rms_norm : ProducerKind::none, {}, in.norm(norm)};
  return in.run(fused_linear,
                FusedArgs{parts, in.x(), in.matrix(y, "the output"), in.device(), producer, swiglu,
                          in.matrix(residual, "the residual"), batch_invariant},
                workspace);
}

size_t run_mixture(nb::handle x, nb::handle ids, nb::handle weights, int64_t experts, int64_t first_expert,
                   const std::array<StackTuple, 3>& stacks, const GatingTuple& gating,
                   const Rounding& rounding, const Maybe& input_scales, nb::handle y,
                   const Maybe& workspace) {
  const Operands in(x);
  const auto& [function, alpha, limit, shift] = gating;
  const Matrix choices = in.matrix(weights, "the routing weights");
  const int64_t pairs = choices.rows * choices.cols;
  const int id_bytes = std::cmp_equal(TensorView(ids, "the ids").size_in_bytes(), 4 * pairs) ? 4 : 8;
  return in.run(
      run_experts,
      ExpertsArgs{
          .experts = experts,
          .gate = in.stack(stacks[0], experts),
          .up = in.stack(stacks[1], experts),
          .down = in.stack(stacks[2], experts),
          .gating = {one_of<GateFunction>({"silu", "gelu", "gelu_tanh"}, function), alpha, limit, shift},
          .x = in.x(),
          .routing = {in.array(ids, "the ids", pairs * id_bytes), id_bytes, choices, first_expert},
          .y = in.matrix(y, "the output"),
          .device = in.device(),
          .activations = options_of(rounding),
          .input_scales =
              input_scales ? in.array<float>(*input_scales, "the input scales", 2 * experts) : nullptr,
          .batch_invariant = batch_invariant},
      workspace);
}

size_t run_blocks(nb::handle x, const std::vector<BlockTuple>& tuples, const AttentionTuple& attention,
                  nb::handle y, nb::handle positions, const MaybeNorm& final_norm,
                  const std::optional<PromptTuple>& prompt, const Maybe& workspace) {
  const Operands in(x);
  const auto& [heads, kv_heads, head_dim, sequences, capacity, cosines, sines, adjacent_pairs] = attention;
  const int64_t tokens = in.x().rows, angles = int64_t{capacity} * (head_dim / 2);
  const int64_t cache = int64_t{sequences} * kv_heads * capacity * head_dim * size_of(in.x().dtype);
  std::vector<DecoderBlock> blocks;
  blocks.reserve(tuples.size());
  for (const auto& [first_norm, qkv, query_norm, key_norm, out, second_norm, gate, up, down, window, keys,
                    values] : tuples) {
    blocks.push_back({in.norm(first_norm),
                      in.projections(qkv),
                      in.norm(query_norm),
                      in.norm(key_norm),
                      in.projection(out),
                      in.norm(second_norm),
                      {in.projection(gate), in.projection(up)},
                      in.projection(down),
                      in.array(keys, "the keys", cache),
                      in.array(values, "the values", cache),
                      window});
  }
  DecoderArgs args{.blocks = blocks,
                   .attention = {heads, kv_heads, head_dim, sequences, capacity,
                                 in.array<float>(cosines, "the cosines", angles),
                                 in.array<float>(sines, "the sines", angles), adjacent_pairs},
                   .x = in.x(),
                   .y = in.matrix(y, "the output"),
                   .positions = in.array<int32_t>(positions, "the positions", tokens),
                   .final_norm = in.norm(final_norm),
                   .device = in.device(),
                   .batch_invariant = batch_invariant};
  nb::object attended;  // It lives until the next block's takes its place.
  if (prompt) {
    args.prompt = {in.array<int32_t>(std::get<0>(*prompt), "the sequences", tokens),
                   in.matrix(std::get<1>(*prompt), "the queries"),
                   [&, attend = &std::get<2>(*prompt)](size_t block) -> Matrix {
                     const nb::gil_scoped_acquire held;
                     attended = (*attend)(block);
                     return in.matrix(attended, "the result of attention");
                   }};
  }
  return in.run(run_decoder, args, workspace);
}

}  // namespace

void bind_fused(nb::module_& m) {
  m.def("produce", run_produce);
  m.def("fused", run_fused);
  m.def("experts", run_mixture);
  m.def("run_decoder", run_blocks);
  m.def("quantized_bytes", [](nb::handle x, std::string_view mode) {
    const Operands in(x);
    return quantized_input_bytes(in.x(), parse_activations(mode), in.device());
  });
}

}  // namespace nybble::python
