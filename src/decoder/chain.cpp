#include "decoder/chain.h"

#include "decoder/feed_forward.h"
#include "ops/validate.h"

namespace nybble {
namespace {

/// Returns the back end.
const Backend& check_call(const DecoderArgs& args) {
  const Matrix& x = args.x;
  check_input(x, args.device);
  check_matrix("the input", x, x.rows, x.cols, x.dtype);
  check_matrix("the output", args.y, x.rows, x.cols, x.dtype);
  check_apart("the output", args.y, x, {});
  if (x.rows > 0) check_cache(args);
  return backend_of(args.device);
}

/// The layers that read the stream. A mixture has none: its router comes first.
Projections inputs_of(const Sublayer& sublayer) {
  if (const auto* attention = std::get_if<Attention>(&sublayer.operation)) return attention->qkv;
  if (const auto* delta = std::get_if<GatedDelta>(&sublayer.operation)) return delta->in;
  if (const auto* mlp = std::get_if<Mlp>(&sublayer.operation)) return mlp->gate_up;
  return {};
}

/// The last one or two layers, if they are dense, have no bias, and give just b and a.
Projections plain_gates(const GatedDelta& delta) {
  const auto is_plain = [](const Projection& part) { return is_given(part.dense) && !is_given(part.bias); };
  for (size_t count = 1; count <= 2 && count < delta.in.size(); ++count) {
    const Projections last = Projections(delta.in).last(count);
    if (std::ranges::all_of(last, is_plain) && outputs_of(last) == int64_t{2} * delta.value_heads)
      return last;
  }
  return {};
}

template <class Work>
decltype(auto) in_sublayer(size_t index, const Work& work) {
  return naming(formatted("sublayer {}", index), work);
}

}  // namespace

Chain::Chain(const DecoderArgs& args, Arena arena)
    : args_(args), backend_(check_call(args)), arena_(arena), scratch_(arena), stream_(args, arena_) {
  if (args.x.rows == 0) return;
  size_t bytes = kWorkspaceAlignment;
  int64_t experts = 0;
  for (size_t index = 0; index < args.sublayers.size(); ++index) {
    const auto& operation = args.sublayers[index].operation;
    if (const auto* moe = std::get_if<Moe>(&operation)) experts = std::max(experts, moe->router.weight.rows);
    if (const auto* attention = std::get_if<Attention>(&operation); attention != nullptr && !args.attend) {
      const AttentionJob job = in_sublayer(index, [&] { return attention_job(*attention, args); });
      bytes = std::max(bytes, backend_.attention_bytes(job, args.batch_invariant, args.device));
    }
    if (const auto* delta = std::get_if<GatedDelta>(&operation)) {
      const DeltaJob job = in_sublayer(index, [&] { return delta_job(*delta, args); });
      bytes = std::max(bytes, backend_.delta_bytes(job, args.device));
    }
  }
  logits_ = arena_.matrix(DType::f32, args.x.rows, std::min<int64_t>(experts, kMaxRoutedExperts) + 1);
  mixer_scratch_ = arena_.take(bytes);
  if (arena.is_live()) backend_.begin_call({mixer_scratch_, bytes}, args.device);
}

void Chain::run() {
  if (args_.x.rows == 0) return;
  for (; next_ < args_.sublayers.size(); ++next_) {
    scratch_ = arena_;
    in_sublayer(next_, [&] { run_sublayer(); });
  }
  naming("the final norm", [&] { stream_.normalise(args_.final_norm, args_.y, arena_); });
}

Ending Chain::ending() const {
  Ending ending{sublayer().post_norm, sublayer().scale, nullptr};
  if (next_ + 1 == args_.sublayers.size()) return ending;
  const Sublayer& following = args_.sublayers[next_ + 1];
  ending.next_layers = inputs_of(following);
  const auto splits = [&] { return stream_.takes_split_norm(ending.next_layers, following.norm); };
  if (stream_.adds_in_kernel(ending) && naming("the next one", splits)) ending.split_norm = &following.norm;
  return ending;
}

void Chain::run_sublayer() {
  const auto& operation = sublayer().operation;
  if (const auto* attention = std::get_if<Attention>(&operation)) return run(*attention);
  if (const auto* delta = std::get_if<GatedDelta>(&operation)) return run(*delta);
  const Ending end = ending();
  FeedForward feed_forward(args_, stream_, sublayer().norm, end);
  if (const auto* mlp = std::get_if<Mlp>(&operation)) return feed_forward.run(*mlp, scratch_);
  feed_forward.run(std::get<Moe>(operation), logits_, scratch_);
}

void Chain::run(const Attention& attention) {
  AttentionJob job = attention_job(attention, args_);
  const MutableMatrix qkv = matrix(job.inputs());
  job.qkv = qkv, job.out = matrix(int64_t{job.heads} * job.head_dim);
  if (args_.attend && job.gated) job.gates = matrix(job.out.cols);
  stream_.read(attention.qkv, sublayer().norm, qkv, scratch_);
  Matrix attended = job.out;
  if (scratch_.is_live() && args_.attend) {
    backend_.append_to_cache(job, args_.device);
    attended = args_.attend({next_, job.out});
    check_matrix("the result of attention", attended, args_.x.rows, job.out.cols, args_.x.dtype);
  } else if (scratch_.is_live()) {
    backend_.attend(job, args_.batch_invariant, mixer_scratch_, args_.device);
  }
  const Producer gating = is_given(job.gates) ? Producer{ProducerKind::sigmoid_gate, job.gates} : Producer{};
  stream_.add_product(attention.out, attended, gating, ending(), scratch_);
}

void Chain::run(const GatedDelta& delta) {
  DeltaJob job = delta_job(delta, args_);
  const MutableMatrix in = matrix(job.inputs());
  job.in = in, job.out = matrix(int64_t{job.value_heads} * job.value_dim);
  const Projections all = delta.in, gates = plain_gates(delta);
  job.gate_input = stream_.split_norm();
  const bool takes_gates =
      !gates.empty() && job.gate_input.exists() && backend_.takes_delta_gates(job, args_.device);
  for (size_t i = 0; i < gates.size() && takes_gates; ++i) job.gate_rows[i] = gates[i].dense;
  stream_.read(takes_gates ? all.first(all.size() - gates.size()) : all, sublayer().norm, in, scratch_);
  if (scratch_.is_live()) backend_.run_delta(job, mixer_scratch_, args_.device);
  stream_.add_product(delta.out, job.out, {}, ending(), scratch_);
}

}  // namespace nybble
