// The residual stream of one call, with what is still owed to it.
//
// Adding to the stream and normalising it take no launch of their own where a neighbour can do them. A decode
// kernel adds the residual itself, and shares the next norm with the layer that reads it: see SplitNorm.
// Other results wait here, until the producer of that layer, which reads them anyway, adds them.
#pragma once

#include "backend/join.h"
#include "formats/slices.h"
#include "nybble/decoder.h"
#include "ops/backends.h"
#include "ops/fused.h"

namespace nybble {

using Projections = std::span<const Projection>;

int64_t outputs_of(Projections parts);

/// What follows a sublayer's operation.
struct Ending {
  Norm post_norm;
  Matrix scale;
  const Norm* split_norm;   // The next sublayer's, if its layers can do the second half.
  Projections next_layers;  // Those that read the stream next.

  bool is_plain() const { return post_norm.weight.data == nullptr && scale.data == nullptr; }
};

class ResidualStream {
 public:
  /// It keeps its buffers from the arena.
  ResidualStream(const DecoderArgs& args, Arena& arena);

  // ---- Reading ----

  /// y = the parts' outputs side by side, from the stream through `norm`, which may be absent. With a
  /// `product` of two parts, it may instead leave that in the first half of y, and then returns true.
  bool read(Projections parts, const Norm& norm, const MutableMatrix& y, Arena arena,
            ProducerKind product = ProducerKind::none);

  /// The same from another input, which has had its norm.
  bool project(Projections parts, const Matrix& x, const MutableMatrix& y, Arena arena,
               ProducerKind product = ProducerKind::none) const;

  /// Writes the stream through `norm`, which may be absent.
  void normalise(const Norm& norm, const MutableMatrix& y, Arena arena);

  /// Empty while anything is owed to it.
  Matrix settled() const { return owed_ == Owed::nothing ? stream_ : Matrix{}; }

  /// Of the norm whose second half is owed, if there is one.
  SplitNorm split_norm() const { return owed_ == Owed::second_half_of_norm ? split_ : SplitNorm{}; }

  /// Whether read() could take the second half of this norm.
  bool takes_split_norm(Projections parts, const Norm& norm) const;

  // ---- Adding. Each comes after a reading. ----

  void add_product(const Projection& part, const Matrix& x, const Producer& producer, const Ending& ending,
                   Arena arena);

  /// Whether an operation's last kernel may add its result to the stream.
  bool adds_in_kernel(const Ending& ending) const { return ending.is_plain() && !args_.all_reduce; }

  /// For such a kernel. Returns where it must write.
  MutableMatrix add_in_kernel(const Ending& ending, Fusion& fusion);

  /// Room for the values of the first term and the second. What is there is kept until the next reading.
  MutableMatrix room(int term) const { return row_slice(rooms_, term * stream_.rows, stream_.rows); }
  void add_terms(Term first, const Ending& ending, Term second = {}, const Matrix& second_logits = {});

  FusedArgs call(Projections parts, const Matrix& x, const MutableMatrix& y, const Producer& producer) const;

 private:
  enum class Owed : uint8_t { nothing, addend, second_half_of_norm, join };

  const MutableMatrix& spare() const { return streams_[stream_.data == streams_[0].data]; }

  /// A producer on the stream, which adds an addend that is owed.
  Producer producer_for(const Norm& norm) const;

  bool run_launches(Projections parts, const Matrix& x, const Producer& producer, const MutableMatrix& y,
                    Arena arena, ProducerKind product) const;

  const DecoderArgs& args_;
  const Backend& backend_;
  Matrix stream_;                     // The caller's input at first, and then our two buffers in turn.
  MutableMatrix streams_[2], rooms_;  // The rooms are neighbours, so that one collective can sum both.
  bool is_live_;
  Owed owed_ = Owed::nothing;
  Matrix addend_{};
  Join join_{};
  SplitNorm split_{};
};

}  // namespace nybble
