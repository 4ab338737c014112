#include "decoder/stream.h"

#include "ops/validate.h"

namespace nybble {
namespace {

/// The last parts, as far as they are all packed or all dense and could be one launch.
Projections last_layer(Projections parts) {
  size_t count = 1;
  while (count < std::min<size_t>(parts.size(), kMostParts) &&
         is_given(parts.last(count + 1)[0].dense) == is_given(parts.back().dense))
    ++count;
  return parts.last(count);
}

}  // namespace

int64_t outputs_of(Projections parts) {
  int64_t outputs = 0;
  for (const Projection& part : parts) outputs += outputs_of(part);
  return outputs;
}

ResidualStream::ResidualStream(const DecoderArgs& args, Arena& arena)
    : args_(args), backend_(backend_of(args.device)), stream_(args.x), is_live_(arena.is_live()) {
  for (MutableMatrix& buffer : streams_) buffer = arena.matrix(args.x.dtype, args.x.rows, args.x.cols);
  rooms_ = arena.matrix(args.x.dtype, 2 * args.x.rows, args.x.cols);
  split_.weighted = room(0);
  split_.squares = reinterpret_cast<float*>(arena.take(args.x.rows * split_.strips() * sizeof(float)));
}

FusedArgs ResidualStream::call(Projections parts, const Matrix& x, const MutableMatrix& y,
                               const Producer& producer) const {
  const int runs = args_.batch.runs;
  return {.parts = parts,
          .x = x,
          .y = y,
          .device = args_.device,
          .producer = producer,
          .batch_invariant = args_.batch_invariant,
          .draft_tokens = runs > 0 && x.rows > 0 && x.rows % runs == 0 ? static_cast<int>(x.rows / runs) : 1};
}

Producer ResidualStream::producer_for(const Norm& norm) const {
  const bool adds = owed_ == Owed::addend;
  if (!is_given(norm.weight)) return adds ? Producer{ProducerKind::add, addend_} : Producer{};
  return adds ? Producer{ProducerKind::rms_norm, addend_, norm, spare()}
              : Producer{ProducerKind::rms_norm, {}, norm};
}

void ResidualStream::normalise(const Norm& norm, const MutableMatrix& y, Arena arena) {
  const bool has_norm = is_given(norm.weight);
  if (has_norm) check_norm("the norm's weight", norm, stream_.cols, stream_.dtype);
  if (owed_ == Owed::join) {
    join_.x = stream_, join_.sum = spare(), join_.norm = norm, join_.normed = y;
    if (arena.is_live()) backend_.join(join_, args_.device);
    stream_ = join_.sum;
  } else {
    const Producer producer = producer_for(norm);
    backend_.run_prologue({stream_, producer, y}, arena, args_.device);
    if (owed_ == Owed::addend) stream_ = has_norm ? producer.sum : y;
  }
  owed_ = Owed::nothing;
}

bool ResidualStream::takes_split_norm(Projections parts, const Norm& norm) const {
  if (parts.empty() || !is_given(norm.weight)) return false;
  for (Projections layer; !parts.empty(); parts = parts.first(parts.size() - layer.size())) {
    layer = last_layer(parts);
    // Nothing runs, so the output only has to lie apart from the input.
    const MutableMatrix y{room(1).data, stream_.dtype, stream_.rows, outputs_of(layer)};
    if (!FusedLayer(call(layer, streams_[0], y, {ProducerKind::rms_norm, {}, norm})).takes_split_norm())
      return false;
  }
  return true;
}

bool ResidualStream::read(Projections parts, const Norm& norm, const MutableMatrix& y, Arena arena,
                          ProducerKind product) {
  const bool has_norm = is_given(norm.weight), is_one_layer = last_layer(parts).size() == parts.size();
  if (!has_norm && owed_ != Owed::nothing) {
    normalise({}, owed_ == Owed::join ? MutableMatrix{} : spare(), arena);
  } else if (has_norm && (owed_ == Owed::join || (owed_ != Owed::second_half_of_norm && !is_one_layer))) {
    const MutableMatrix normed = arena.matrix(stream_.dtype, stream_.rows, stream_.cols);
    normalise(norm, normed, arena);
    return project(parts, normed, y, arena, product);
  }
  const Producer producer = producer_for(norm);
  const bool has_product = run_launches(parts, stream_, producer, y, arena, product);
  if (std::exchange(owed_, Owed::nothing) == Owed::addend) stream_ = producer.sum;
  return has_product;
}

bool ResidualStream::project(Projections parts, const Matrix& x, const MutableMatrix& y, Arena arena,
                             ProducerKind product) const {
  return run_launches(parts, x, {}, y, arena, product);
}

bool ResidualStream::run_launches(Projections parts, const Matrix& x, const Producer& producer,
                                  const MutableMatrix& y, Arena arena, ProducerKind product) const {
  bool has_product = false;
  // Backwards: later layers are small, such as a delta net's gates, and the first fetches weights as they
  // run.
  for (Projections own; !parts.empty(); parts = parts.first(parts.size() - own.size())) {
    own = last_layer(parts);
    FusedArgs args =
        call(own, x, column_slice(y, outputs_of(parts) - outputs_of(own), outputs_of(own)), producer);
    FusedLayer layer(args);
    has_product = product != ProducerKind::none && own.size() == 2 && layer.finishes_in_kernel();
    if (has_product) {
      args.swiglu = true, args.y.cols /= 2;
      layer = FusedLayer(args);
      if (product == ProducerKind::gelu_product) layer.use_gelu();
    }
    if (owed_ == Owed::second_half_of_norm) layer.finish_norm(split_);
    layer.run(arena);
  }
  return has_product;
}

MutableMatrix ResidualStream::add_in_kernel(const Ending& ending, Fusion& fusion) {
  const MutableMatrix y = spare();
  fusion.residual = std::exchange(stream_, y);
  if (ending.split_norm != nullptr) {
    split_.norm = *ending.split_norm, fusion.started = split_;
    owed_ = Owed::second_half_of_norm;
  }
  return y;
}

void ResidualStream::add_product(const Projection& part, const Matrix& x, const Producer& producer,
                                 const Ending& ending, Arena arena) {
  FusedArgs args = call({&part, 1}, x, room(0), producer);
  if (FusedLayer alone(args); !adds_in_kernel(ending) || !alone.finishes_in_kernel()) {
    alone.run(arena);
    return add_terms({room(0)}, ending);
  }
  Fusion fusion;
  args.y = add_in_kernel(ending, fusion), args.residual = fusion.residual;
  FusedLayer layer(args);
  layer.start_norm(fusion.started);
  layer.run(arena);
}

void ResidualStream::add_terms(Term first, const Ending& ending, Term second, const Matrix& second_logits) {
  const bool has_second = is_given(second.values);
  if (args_.all_reduce && is_live_) {
    const Matrix own = has_second ? rooms_ : room(0), sums = args_.all_reduce(own);
    check_matrix("the sum over ranks", sums, own.rows, own.cols, own.dtype);
    check_pointer("the sum over ranks", sums.data, 16);
    first.values = row_slice(sums, 0, stream_.rows);
    if (has_second) second.values = row_slice(sums, stream_.rows, stream_.rows);
  }
  if (ending.is_plain() && !is_given(first.norm.weight) && !has_second) {
    owed_ = Owed::addend, addend_ = first.values;
    return;
  }
  if (stream_.cols % 8 != 0 || stream_.cols > kMaxJoinCols) {
    fail("post-norms, scales and shared experts expect a multiple of 8 channels up to {}, found {}",
         kMaxJoinCols, stream_.cols);
  }
  for (const Norm& norm : {first.norm, second.norm, ending.post_norm}) {
    if (is_given(norm.weight)) check_norm("a post-norm's weight", norm, stream_.cols, stream_.dtype);
  }
  if (is_given(ending.scale)) check_matrix("the scale", ending.scale, 1, 1, ending.scale.dtype);
  join_ = {.terms = {first, second},
           .second_logits = second_logits,
           .post_norm = ending.post_norm,
           .scale = ending.scale};
  owed_ = Owed::join;
}

}  // namespace nybble
