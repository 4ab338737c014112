// A fused layer: what it prepares, which parts share a launch, and what is left for afterwards.
#pragma once

#include <vector>

#include "backend/backend.h"
#include "ops/produce.h"

namespace nybble {

inline int64_t outputs_of(const Projection& part) {
  return part.dense.data != nullptr ? part.dense.rows : part.weight.shape.rows;
}

class FusedLayer {
 public:
  /// Throws unless the call is right. The parts must outlive this.
  explicit FusedLayer(const FusedArgs& args);

  /// The same, where no decoder has made the launches around it.
  static FusedLayer alone(const FusedArgs& args);

  /// Whether one launch writes y, whatever the epilogue.
  bool finishes_in_kernel() const { return finishes_in_kernel_; }

  /// Whether that launch can also be the second half of its producer: see SplitNorm.
  bool takes_split_norm() const;

  /// The first half, for a layer with a residual that finishes in its kernel.
  void start_norm(const SplitNorm& split) { fusion_.started = split; }
  void finish_norm(const SplitNorm& split);

  /// In place of SwiGLU, for a layer that finishes in its kernel.
  void use_gelu() { fusion_.gelu = true; }

  void run(Arena arena) const;

 private:
  struct Part {
    const Projection& projection;
    Product call;                // Its operands are filled in as they come to exist.
    const KernelTraits* kernel;  // Null for a dense one that is left to multiply_dense().
  };

  bool rounds_alike() const;
  bool rounds_in_kernel() const;
  bool leaves_room() const;
  Epilogue epilogue() const;
  Matrix prepare_inputs(std::vector<Part>& parts, Arena& arena) const;
  void multiply_packed(std::span<const Part> parts, Arena arena) const;
  void multiply_dense(const Matrix& x, const Matrix& weight, const Matrix& addend, const MutableMatrix& y,
                      Arena arena) const;

  FusedArgs args_;
  const Backend* backend_;
  std::vector<Part> parts_;
  bool joined_ = true, finishes_in_kernel_ = true;
  Fusion fusion_;
  SplitNorm prologues_norm_{};  // If the prologue finishes it, and not the product.
};

}  // namespace nybble
