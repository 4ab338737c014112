// What the rest of the library sees of the CPU kernels.
#pragma once

#include "backend/product.h"

namespace nybble {
struct Attention;
struct ExpertsArgs;
struct Mixture;
struct Production;
}  // namespace nybble

namespace nybble::cpu {

struct Features {
  bool avx2 = false;    // With FMA and F16C.
  bool avx512 = false;  // F, BW and DQ.
};

Features features();
size_t workspace_bytes(const LinearArgs& args);

/// Runs on OpenMP's threads, which are PyTorch's too. The result does not depend on their number.
void linear(const Product& args, Kernel kernel, float* workspace);

/// `outputs` is the mixture's, to be written first.
void experts(const ExpertsArgs& args, const Mixture& mixture, const MutableMatrix& outputs);

float dot(const float* a, const float* b, int64_t count);

/// y = addend + x W^T. The addend is y itself, one row for all tokens, or empty.
void add_dense_product(const Matrix& x, const Matrix& weight, const Matrix& addend, const MutableMatrix& y);

/// It quantises nothing: every target must have values.
void produce(const Production& job);

/// Both store the tokens' keys and values. The first leaves their queries in `out`.
void append_to_cache(const Attention& attention);
void attend(const Attention& attention);

}  // namespace nybble::cpu
