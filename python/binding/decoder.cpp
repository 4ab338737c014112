// The decoder. Its blocks are converted once, and a prompt stops at each block for PyTorch's attention.

#include "call.h"
#include "decoder/chain.h"

namespace nybble::python {
namespace {

using MaybeNorm = std::optional<NormValue>;

struct BlockValue {
  NormValue attention_norm;
  std::vector<ProjectionValue> qkv;
  MaybeNorm query_norm, key_norm;
  ProjectionValue out;
  NormValue mlp_norm;
  ProjectionValue gate, up, down;
  int64_t window;
};

class DecoderValue {
 public:
  /// `cache` is [blocks, 2, sequences, KV heads, capacity, head_dim].
  DecoderValue(std::vector<BlockValue> blocks, const MaybeNorm& final_norm, const TorchTensor& cache,
               int heads, const TorchTensor& cos, const TorchTensor& sin, bool adjacent_pairs)
      : values_(std::move(blocks)), final_norm_(final_norm), held_{cache, cos, sin} {
    const TensorView view(cache, "the cache");
    const std::vector<int64_t> sizes = view.shape();
    if (sizes.size() != 6 || sizes[0] != std::ssize(values_) || sizes[1] != 2 ||
        std::ranges::max(sizes) > INT32_MAX)
      fail("expected a cache of keys and values for {} blocks, found {}", values_.size(), sizes);
    place_ = view.place(), dtype_ = view.matrix().dtype;
    const auto table = [&](const TorchTensor& tensor, const char* role) {
      return static_cast<const float*>(
          bytes_beside(place_, tensor, role, sizes[4] * (sizes[5] / 2) * sizeof(float)));
    };
    const auto size = [&](int i) { return static_cast<int>(sizes[i]); };
    attention_ = {
        heads,         size(3), size(5), size(2), size(4), table(cos, "the cosines"), table(sin, "the sines"),
        adjacent_pairs};

    const auto part = [&](const ProjectionValue& value) {
      return value.place.expect_beside(place_), value.projection;
    };
    const auto norm = [&](const MaybeNorm& value) { return norm_beside(place_, value); };
    auto* memory = static_cast<std::byte*>(view.bytes(view.size_in_bytes()));
    for (const BlockValue& b : values_) {
      const size_t half = view.size_in_bytes() / values_.size() / 2;
      std::vector<Projection> qkv;
      for (const ProjectionValue& value : b.qkv) qkv.push_back(part(value));
      blocks_.push_back({norm(b.attention_norm),
                         qkv,
                         norm(b.query_norm),
                         norm(b.key_norm),
                         part(b.out),
                         norm(b.mlp_norm),
                         {part(b.gate), part(b.up)},
                         part(b.down),
                         memory,
                         memory + half,
                         b.window});
      memory += 2 * half;
    }
  }

  DecoderArgs args_for(const Call& call, const TorchTensor& y, const TorchTensor& positions) const {
    const Matrix x = call.input();
    place_.expect_beside(call.place());
    if (x.dtype != dtype_)
      fail("expected the input in the blocks' type, {}; found {}", name(dtype_), name(x.dtype));
    for (const DecoderBlock& block : blocks_) {
      for (const Projection& part : block.qkv) call.reads(part.weight, part.activations);
      for (const Projection* part : {&block.out, &block.gate_up[0], &block.gate_up[1], &block.down})
        call.reads(part->weight, part->activations);
    }
    return {.blocks = blocks_,
            .attention = attention_,
            .x = x,
            .y = call.matrix(y, "the output"),
            .positions = call.array<int32_t>(positions, "the positions", x.rows),
            .final_norm = norm_beside(place_, final_norm_),
            .device = call.device(),
            .batch_invariant = batch_invariant};
  }

  void step(const TorchTensor& x, const TorchTensor& y, const TorchTensor& positions) const {
    Call call(x);
    call.run(run_decoder, args_for(call, y, positions));
  }

 private:
  std::vector<BlockValue> values_;
  MaybeNorm final_norm_;
  std::array<nb::object, 3> held_;
  Place place_;
  DType dtype_;
  AttentionShape attention_;
  std::vector<DecoderBlock> blocks_;
};

/// Each block's queries are ready after begin_block(), and end_block() takes the result of attention.
class PromptRun {
 public:
  PromptRun(const DecoderValue& decoder, const TorchTensor& x, const TorchTensor& y,
            const TorchTensor& positions, const TorchTensor& sequences, const TorchTensor& queries)
      : held_{y, positions, sequences, queries}, call_(x), args_(decoder.args_for(call_, y, positions)) {
    if (args_.x.rows == 0) fail("expected a prompt, found no token");
    args_.prompt = {call_.array<int32_t>(sequences, "the sequences", args_.x.rows),
                    call_.matrix(queries, "the queries"), [](size_t) { return Matrix{}; }};
    chain_.emplace(args_, Arena::in(call_.workspace(workspace_bytes(args_))));
  }

  void begin_block() {
    if (next_ == args_.blocks.size()) fail("expected another block, found none");
    const nb::gil_scoped_release released;
    chain_->begin_block(next_);
  }

  void end_block(const TorchTensor& attended) {
    if (next_ == args_.blocks.size()) fail("expected another block, found none");
    const Matrix result = call_.matrix(attended, "the result of attention");
    const nb::gil_scoped_release released;
    chain_->end_block(next_++, result);
    if (next_ == args_.blocks.size()) chain_->finish();
  }

 private:
  std::array<nb::object, 4> held_;
  Call call_;
  DecoderArgs args_;
  std::optional<Chain> chain_;
  size_t next_ = 0;
};

}  // namespace

void bind_decoder(nb::module_& m) {
  nb::class_<BlockValue>(m, "DecoderBlock")
      .def(nb::init<NormValue, std::vector<ProjectionValue>, MaybeNorm, MaybeNorm, ProjectionValue, NormValue,
                    ProjectionValue, ProjectionValue, ProjectionValue, int64_t>(),
           nb::kw_only(), "attention_norm"_a, "qkv"_a, "query_norm"_a.none(), "key_norm"_a.none(), "out"_a,
           "mlp_norm"_a, "gate"_a, "up"_a, "down"_a, "window"_a);
  nb::class_<DecoderValue>(m, "Decoder")
      .def(nb::init<std::vector<BlockValue>, MaybeNorm, TorchTensor, int, TorchTensor, TorchTensor, bool>(),
           "blocks"_a, "final_norm"_a.none(), "cache"_a, "heads"_a, "cos"_a, "sin"_a, "adjacent_pairs"_a)
      .def("step", &DecoderValue::step, "x"_a, "y"_a, "positions"_a);
  nb::class_<PromptRun>(m, "PromptRun")
      .def(nb::init<const DecoderValue&, TorchTensor, TorchTensor, TorchTensor, TorchTensor, TorchTensor>(),
           nb::keep_alive<1, 2>(), "decoder"_a, "x"_a, "y"_a, "positions"_a, "sequences"_a, "queries"_a)
      .def("begin_block", &PromptRun::begin_block)
      .def("end_block", &PromptRun::end_block, "attended"_a);
}

}  // namespace nybble::python
