#include "decoder/feed_forward.h"

#include <cmath>

#include "backend/routing.h"
#include "formats/slices.h"
#include "ops/experts/experts.h"
#include "ops/validate.h"

namespace nybble {
namespace {

void check_router(const Moe& moe, const Matrix& x) {
  const Router& router = moe.router;
  const int64_t experts = router.weight.rows;
  if (router.choices < 1 || router.choices > std::min<int64_t>(experts, kMaxRouterChoices) ||
      experts > kMaxRoutedExperts) {
    fail("expected 1 to {} choices among at most {} experts, found {} among {}", kMaxRouterChoices,
         kMaxRoutedExperts, router.choices, experts);
  }
  if (moe.first_expert < 0 || moe.own_experts < (moe.first_expert > 0) ||
      moe.own_experts > experts - moe.first_expert)
    fail("expected some of {} experts, found {} from {} on", experts, moe.own_experts, moe.first_expert);
  const DType dtype = router.weight.dtype == DType::f32 ? DType::f32 : x.dtype;
  check_matrix("the router's weight", router.weight, experts, x.cols, dtype);
  if (moe.shared && is_given(moe.shared->gate))
    check_matrix("the shared expert's gate", moe.shared->gate, 1, x.cols, dtype);
  for (const Matrix& row : {router.bias, router.choice_bias, router.expert_scales}) {
    if (is_given(row)) check_matrix("the router's biases and scales", row, 1, experts, row.dtype);
  }
  if (is_given(router.choice_bias) && !router.sigmoid)
    fail("expected a bias for choosing only beside sigmoids, found one beside a softmax");
  if (!std::isfinite(router.logit_scale) || !std::isfinite(router.weight_scale))
    fail("expected a router with finite scales, found {} and {}", router.logit_scale, router.weight_scale);
  if (is_given(router.norm.weight)) check_norm("the router's norm", router.norm, x.cols, x.dtype);
}

}  // namespace

FeedForward::Inner FeedForward::gate_and_up(const Mlp& mlp, const Norm& norm, const Matrix& normed,
                                            Arena& arena) {
  if (mlp.function != GateFunction::silu && mlp.function != GateFunction::gelu_tanh)
    fail("expected an MLP with silu or gelu_tanh, found function {}", static_cast<int>(mlp.function));
  const ProducerKind product =
      mlp.function == GateFunction::silu ? ProducerKind::silu_product : ProducerKind::gelu_product;
  const Projections parts = mlp.gate_up;
  const int64_t outputs = outputs_of(parts), width = mlp.side_column ? outputs : outputs / 2;
  const bool is_pair = parts.size() == 2 && !mlp.side_column && outputs_of(parts[0]) == outputs_of(parts[1]);
  if (!is_pair && (parts.size() != 1 || (!mlp.side_column && outputs % 2 != 0))) {
    fail("expected gate and up of equal height, found {} layers with {} outputs", parts.size(), outputs);
  }
  const MutableMatrix both = matrix(outputs, arena);
  Matrix up = column_slice(both, width, width);
  if (mlp.side_column) {
    check_matrix("the side input", args_.side, args_.x.rows, args_.side.cols, args_.x.dtype);
    if (*mlp.side_column < 0 || *mlp.side_column > args_.side.cols - width)
      fail("expected {} side channels from {} on, found {} in all", width, *mlp.side_column, args_.side.cols);
    up = column_slice(args_.side, *mlp.side_column, width);
  }
  const bool has_product = is_given(normed) ? stream_.project(parts, normed, both, arena, product)
                                            : stream_.read(parts, norm, both, arena, product);
  return {column_slice(both, 0, width), has_product ? Producer{} : Producer{product, up}};
}

void FeedForward::run(const Mlp& mlp, Arena arena) {
  const auto [x, producer] = gate_and_up(mlp, norm_, {}, arena);
  stream_.add_product(mlp.down, x, producer, ending_, arena);
}

Matrix FeedForward::score(const Moe& moe, const MutableMatrix& logits, Arena& arena) {
  const Router& router = moe.router;
  const bool has_own_norm = is_given(router.norm.weight);
  const MutableMatrix normed = matrix(args_.x.cols, arena);
  if (has_own_norm) stream_.normalise(norm_, normed, arena);

  const Norm& norm = has_own_norm ? router.norm : norm_;
  Scoring job{stream_.settled(),
              norm,
              has_own_norm ? matrix(args_.x.cols, arena) : normed,
              router.weight,
              moe.shared ? moe.shared->gate : Matrix{},
              logits};
  for (size_t i = 0; i < std::min<size_t>(ending_.next_layers.size(), kMostParts); ++i) {
    const auto& [weight, dense] = std::tie(ending_.next_layers[i].weight, ending_.next_layers[i].dense);
    job.next_weights[i] = is_given(dense)
                              ? Scoring::Bytes{dense.data, dense.rows * dense.cols * size_of(dense.dtype)}
                              : Scoring::Bytes{weight.data, PackedLayout(weight.shape).bytes()};
  }
  if (is_given(job.x) && is_given(norm.weight)) {
    check_norm("the norm's weight", norm, job.x.cols, job.x.dtype);
    if (backend_.score_at_once(job, arena, args_.device)) return normed;
  }
  stream_.normalise(norm, job.normed, arena);
  job.x = job.normed, job.norm = {};
  if (backend_.score_at_once(job, arena, args_.device)) return normed;
  int64_t first = 0;
  for (const Matrix& weight : {job.weight, job.shared_gate}) {
    if (!is_given(weight)) continue;
    const MutableMatrix own = column_slice(logits, std::exchange(first, weight.rows), weight.rows);
    backend_.multiply_dense({job.x, weight, {}, own, args_.batch_invariant}, arena, args_.device);
  }
  return normed;
}

void FeedForward::run(const Moe& moe, const MutableMatrix& logits, Arena arena) {
  check_router(moe, args_.x);
  const int64_t tokens = args_.x.rows, experts = moe.router.weight.rows, choices = moe.router.choices;
  const Matrix normed = score(moe, logits, arena);
  const ExpertChoice choice{moe.router, column_slice(logits, 0, experts), moe.router.bias};
  const Chosen chosen{reinterpret_cast<int32_t*>(arena.take(tokens * choices * sizeof(int32_t))),
                      reinterpret_cast<float*>(arena.take(tokens * choices * sizeof(float)))};
  ExpertsArgs call{.experts = moe.own_experts > 0 ? moe.own_experts : experts,
                   .gate = moe.gate,
                   .up = moe.up,
                   .down = moe.down,
                   .gating = moe.gating,
                   .x = normed,
                   .routing = {chosen.ids,
                               sizeof(int32_t),
                               {chosen.weights, DType::f32, tokens, choices},
                               moe.first_expert},
                   .y = stream_.room(0),
                   .device = args_.device,
                   .activations = moe.activations,
                   .input_scales = moe.input_scales,
                   .batch_invariant = args_.batch_invariant};
  check_experts(call);

  Term shared{};
  Matrix shared_logits{};
  if (moe.shared) {
    const SharedExpert& mlp = *moe.shared;
    Arena own = arena;
    const auto [x, producer] = gate_and_up(mlp, mlp.norm, is_given(mlp.norm.weight) ? Matrix{} : normed, own);
    FusedLayer(stream_.call({&mlp.down, 1}, x, stream_.room(1), producer)).run(own);
    shared = {stream_.room(1), mlp.post_norm};
    if (is_given(mlp.gate)) shared_logits = column_slice(logits, experts, 1);
  }
  if (call.experts == experts && backend_.fuses_routing(call)) {
    Fusion fusion;
    const bool adds = stream_.adds_in_kernel(ending_) && !moe.shared && !is_given(moe.post_norm.weight);
    if (adds) call.y = stream_.add_in_kernel(ending_, fusion);
    backend_.route_and_run_experts(call, choice, fusion, arena);
    if (adds) return;
  } else {
    if (arena.is_live()) backend_.choose_experts(choice, chosen, args_.device);
    run_experts_in(call, arena);
  }
  stream_.add_terms({stream_.room(0), moe.post_norm}, ending_, shared, shared_logits);
}

}  // namespace nybble
