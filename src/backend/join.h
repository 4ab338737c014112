// What a sublayer with post-norms, a scale or two results adds to the stream, together with the next norm.
#pragma once

#include "backend/prologue.h"
#include "nybble/model.h"

namespace nybble {

/// T(norm(values)). Any norm may be absent, and so may the second term.
struct Term {
  Matrix values;
  Norm norm;
};

/// sum = T(T(x + post_norm(T(first + T(second share)))) scale), and normed = norm(sum). Rows are whole chunks
/// of 16 bytes.
struct Join {
  Matrix x;
  Term terms[2];
  Matrix second_logits;  // [tokens, 1] in F32, or empty for a share of 1.
  Norm post_norm;
  Matrix scale;
  MutableMatrix sum;
  Norm norm;
  MutableMatrix normed;

  NYBBLE_HD float second_share(int64_t token) const {
    return second_logits.data != nullptr ? round_to(x.dtype, sigmoid(float_at(second_logits, token, 0))) : 1;
  }
};

}  // namespace nybble
