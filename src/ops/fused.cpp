#include "ops/fused.h"

#include <algorithm>

#include "formats/slices.h"
#include "ops/input.h"
#include "ops/linear.h"
#include "ops/staged_operands.h"
#include "ops/validate.h"

namespace nybble {
namespace {

bool is_corrected(const Projection& part) { return is_given(part.down) || is_given(part.up); }

void check_part(const Projection& part, const FusedArgs& args) {
  const Matrix& x = args.x;
  const int64_t rows = outputs_of(part);
  if (is_given(part.dense)) {
    if (part.weight.data != nullptr || part.activations.mode != Activations::automatic) {
      fail("expected no packed weight and no mode of activations beside a dense weight");
    }
    check_matrix("the dense weight", part.dense, std::max<int64_t>(part.dense.rows, 1), x.cols, x.dtype);
  } else {
    check_pointer("the packed weight", part.weight.data, 16);
  }
  if (is_given(part.bias)) check_matrix("the bias", part.bias, 1, rows, part.bias.dtype);
  if (is_corrected(part)) {
    const int64_t rank = std::max<int64_t>(part.down.rows, 1);
    check_matrix("the correction's first matrix", part.down, rank, x.cols, x.dtype);
    check_matrix("the correction's second matrix", part.up, rows, rank, x.dtype);
  }
  check_transform("a transform", part.transform, x.cols);
  check_transform("an output transform", part.output_transform, rows);
}

void check_outputs(const FusedArgs& args) {
  int64_t rows = 0;
  for (const Projection& part : args.parts) rows += outputs_of(part);
  if (args.swiglu &&
      (args.parts.size() != 2 || rows != 2 * outputs_of(args.parts[0]) || is_given(args.residual))) {
    fail("SwiGLU expects two parts of equal height and no residual, found {} parts with {} rows",
         args.parts.size(), rows);
  }
  check_matrix("the output", args.y, args.x.rows, args.swiglu ? rows / 2 : rows, args.x.dtype);
  check_apart("the output", args.y, args.x, args.producer);
  if (!is_given(args.residual)) return;
  check_matrix("the residual", args.residual, args.x.rows, rows, args.x.dtype);
  if (overlap(args.residual, args.y) &&
      (args.residual.data != args.y.data || args.residual.stride != args.y.stride)) {
    fail("expected the residual to be the output itself or apart from it, found that they overlap");
  }
}

/// Whether two calls, which both chose `kernel`, differ only in their rows and pointers.
bool can_join(const LinearArgs& a, const LinearArgs& b, const KernelTraits& kernel) {
  const auto traits = [&](const LinearArgs& args) {
    const Format format = kernel.weight_for(args).format;
    return std::pair(format == Format::fp8_tensor ? Format::fp8 : format,
                     quantizes(args) ? args.activations.mode : Activations::automatic);
  };
  return a.x.rows <= kernel.joined_tokens && traits(a) == traits(b);
}

bool wants_same(const Target& a, const Target& b) {
  const auto traits = [](const Target& target) {
    const InputQuantizer& q = target.quantizer;
    return std::tuple(target.transform, q.layout.mode, q.layout.form, q.stored_scale);
  };
  return traits(a) == traits(b);
}

}  // namespace

FusedLayer::FusedLayer(const FusedArgs& args) : args_(args), backend_(&backend_of(args.device)) {
  if (args.parts.empty() || args.parts.size() > kMostParts)
    fail("expected 1 to {} parts, found {}", kMostParts, args.parts.size());
  check_input(args.x, args.device);
  if (args.draft_tokens < 1 || args.x.rows % args.draft_tokens != 0)
    fail("expected whole drafts of {} tokens, found {} rows", args.draft_tokens, args.x.rows);
  check_producer(args.producer, args.x);
  parts_.reserve(args.parts.size());
  for (const Projection& projection : args.parts) {
    check_part(projection, args);
    const Matrix& dense = projection.dense;
    const Product call{{.weight = is_given(dense) ? PackedWeight{{kPlain, dense.rows, dense.cols}, dense.data}
                                                  : projection.weight,
                        .x = args.x,
                        .y = {nullptr, args.x.dtype, args.x.rows, outputs_of(projection)},
                        .bias = projection.bias,
                        .device = args.device,
                        .activations = projection.activations,
                        .batch_invariant = args.batch_invariant}};
    const KernelTraits* kernel = !is_given(dense)             ? &checked_kernel(call)
                                 : dense.stride == dense.cols ? backend_->plain_kernel(call)
                                                              : nullptr;
    parts_.push_back({projection, call, kernel});
    joined_ &= kernel != nullptr && kernel == parts_[0].kernel && can_join(parts_[0].call, call, *kernel) &&
               projection.output_transform.data == nullptr;
    finishes_in_kernel_ &= joined_ && args.x.rows <= kernel->epilogue_tokens && !is_corrected(projection);
  }
  check_outputs(args);
  finishes_in_kernel_ &= parts_.size() == 1 || !is_given(args.residual);
  fusion_.residual = args.residual, fusion_.draft_tokens = args.draft_tokens;
}

FusedLayer FusedLayer::alone(const FusedArgs& args) {
  FusedLayer layer(args);
  layer.fusion_.is_alone = true;
  return layer;
}

/// Whether all parts take one quantised copy of the input, with no transform.
bool FusedLayer::rounds_alike() const {
  const ActivationOptions& first = parts_[0].call.activations;
  return joined_ && std::ranges::all_of(parts_, [&](const Part& part) {
           return quantizes(part.call) && part.call.activations.scale == first.scale &&
                  part.projection.transform.data == nullptr;
         });
}

/// In a decoder's chain of launches, a prologue is faster.
bool FusedLayer::rounds_in_kernel() const {
  return fusion_.is_alone && args_.producer.kind == ProducerKind::none && rounds_alike() &&
         parts_[0].kernel->would_round(parts_[0].call);
}

bool FusedLayer::leaves_room() const {
  const auto is_plain = [](const Part& part) { return part.projection.transform.data == nullptr; };
  if (!joined_ || args_.producer.kind != ProducerKind::none || is_plain(parts_[0])) return false;
  const auto can_leave_room = parts_[0].kernel->can_leave_room;
  return can_leave_room != nullptr && std::ranges::all_of(parts_, [&](const Part& part) {
           return is_plain(part) || can_leave_room(part.call, part.projection.transform);
         });
}

bool FusedLayer::takes_split_norm() const {
  const Producer& producer = args_.producer;
  if (!finishes_in_kernel_ || producer.kind != ProducerKind::rms_norm || is_given(producer.other) ||
      args_.x.dtype != DType::bf16) {
    return false;
  }
  // A transform is linear, so the norm's scale can wait for the sums. It cannot wait for a quantiser.
  if (!quantizes(parts_[0].call)) return true;
  return rounds_alike() && has_whole_chunks(args_.x) && has_aligned_rows(producer.norm.weight);
}

void FusedLayer::finish_norm(const SplitNorm& split) {
  args_.producer = {};
  if (!quantizes(parts_[0].call)) args_.x = split.weighted;
  (quantizes(parts_[0].call) ? prologues_norm_ : fusion_.finished) = split;
}

Epilogue FusedLayer::epilogue() const {
  using enum Epilogue;
  return !finishes_in_kernel_ ? none : args_.swiglu ? swiglu : is_given(args_.residual) ? residual : none;
}

/// Points each part at its input. Returns the producer's plain result, if a part needs it.
Matrix FusedLayer::prepare_inputs(std::vector<Part>& parts, Arena& arena) const {
  const Matrix& x = args_.x;
  if (rounds_in_kernel()) return x;
  Prologue job{.x = x,
               .producer = args_.producer,
               .batch_invariant = args_.batch_invariant,
               .has_room = leaves_room(),
               .norm = prologues_norm_};
  Matrix plain = job.producer.kind == ProducerKind::none ? x : Matrix{};
  for (auto& [projection, call, kernel] : parts) {
    const bool is_plain = !quantizes(call) && projection.transform.data == nullptr;
    if (plain.data == nullptr && (is_plain || is_corrected(projection))) {
      plain = job.plain = arena.matrix(x.dtype, x.rows, x.cols);
    }
    if (is_plain) {
      call.x = plain;
      continue;
    }

    const auto [mode, scale, exact_tokens] = call.activations;
    Target wanted{projection.transform};
    if (quantizes(call)) wanted.quantizer = {x, {kernel->form, mode, x.dtype, x.rows, x.cols}, scale};
    Target* const end = job.targets + job.count;
    Target* const target =
        std::find_if(job.targets, end, [&](const Target& made) { return wants_same(made, wanted); });
    if (target == end) {
      if (quantizes(call)) {
        wanted.quantizer.out = arena.take(wanted.quantizer.layout.bytes());
      } else {
        wanted.values = arena.matrix(x.dtype, x.rows, x.cols);
      }
      job.targets[job.count++] = wanted;
    }
    call.x = quantizes(call) ? Matrix{nullptr, x.dtype, x.rows, x.cols} : target->values;
    if (quantizes(call)) call.quantized = {mode, scale, x.dtype, x.rows, x.cols, target->quantizer.out};
  }
  if (job.count > 0 || job.plain.data != nullptr) backend_->run_prologue(job, arena, args_.device);
  return plain;
}

void FusedLayer::multiply_packed(std::span<const Part> parts, Arena arena) const {
  const KernelTraits& kernel = *parts[0].kernel;
  std::vector<Product> products;
  products.reserve(parts.size());
  for (const Part& part : parts) {
    const StagedOperands staged(part.call, kernel, true);
    std::byte* memory = arena.take(staged.bytes());
    products.push_back(arena.is_live() ? staged.prepare(part.call, memory) : part.call);
  }
  std::byte* workspace = arena.take(backend_->workspace_bytes(products, kernel.id));
  if (!arena.is_live()) return;
  Fusion fusion = fusion_;
  fusion.leaves_room = leaves_room();
  multiply(products, kernel, workspace, epilogue(), fusion);
  for (Part part : parts) {
    if (epilogue() != Epilogue::none || fusion.finished.exists())
      part.call.x.data = nullptr;  // y is not its product.
    if (!is_given(part.projection.dense)) check_if_asked(part.call);
  }
}

void FusedLayer::multiply_dense(const Matrix& x, const Matrix& weight, const Matrix& addend,
                                const MutableMatrix& y, Arena arena) const {
  backend_->multiply_dense({x, weight, addend, y, args_.batch_invariant}, arena, args_.device);
}

void FusedLayer::run(Arena arena) const {
  const DType dtype = args_.x.dtype;
  const int64_t tokens = args_.x.rows;
  if (tokens == 0) return;
  std::vector<Part> parts = parts_;
  const Matrix plain = prepare_inputs(parts, arena);

  const bool finishes_later = !finishes_in_kernel_ && (args_.swiglu || is_given(args_.residual));
  const int64_t rows = args_.y.cols;
  const MutableMatrix out =
      finishes_later ? arena.matrix(dtype, tokens, args_.swiglu ? 2 * rows : rows) : args_.y;
  int64_t first = 0;
  for (Part& part : parts) {
    part.call.y = column_slice(out, first, part.call.y.cols);
    if (finishes_later || !args_.swiglu) first += part.call.y.cols;
  }
  if (joined_) multiply_packed(parts, arena);

  for (Part& part : parts) {
    const auto& [projection, call, kernel] = part;
    const MutableMatrix place = call.y;
    Arena own = arena;
    if (projection.output_transform.data != nullptr) part.call.y = own.matrix(dtype, tokens, place.cols);
    if (kernel == nullptr) {
      multiply_dense(call.x, projection.dense, call.bias, call.y, own);
    } else if (!joined_) {
      multiply_packed({&part, 1}, own);
    }
    if (is_corrected(projection)) {
      const MutableMatrix narrow = own.matrix(dtype, tokens, projection.down.rows);
      multiply_dense(plain, projection.down, {}, narrow, own);
      multiply_dense(narrow, projection.up, call.y, call.y, own);
    }
    if (projection.output_transform.data != nullptr) {
      Prologue job{.x = call.y, .batch_invariant = args_.batch_invariant};
      job.targets[job.count++] = {projection.output_transform, place};
      backend_->run_prologue(job, own, args_.device);
    }
  }
  if (!finishes_later) return;
  const Producer epilogue = args_.swiglu ? Producer{ProducerKind::silu_product, column_slice(out, rows, rows)}
                                         : Producer{ProducerKind::add, args_.residual};
  backend_->run_prologue({column_slice(out, 0, rows), epilogue, args_.y}, arena, args_.device);
}

size_t workspace_bytes(const FusedArgs& args) {
  return Arena::measure([layer = FusedLayer::alone(args)](Arena arena) { layer.run(arena); });
}

void fused_linear(const FusedArgs& args, std::span<std::byte> workspace) {
  Arena::run(workspace, [layer = FusedLayer::alone(args)](Arena arena) { layer.run(arena); });
}

}  // namespace nybble
