// Quantising an input.
#include <algorithm>

#include "cpu/operations.h"
#include "quant/activations.h"
#include "quant/pass.h"

namespace nybble::cpu {
namespace {

using InputPiece = InputRun[kInputPiece / kInputRun];

/// Zeros past the end of the token. Returns the maximum.
float read_piece(const Matrix& x, int64_t token, int64_t col, InputPiece& piece) {
  float values[kInputPiece] = {};
  read_floats(x, token, col, std::min<int64_t>(kInputPiece, x.cols - col), values);
  memcpy(piece, values, sizeof values);
  return finite_max(values, kInputPiece);
}

float token_max(const Matrix& x, int64_t token) {
  InputPiece piece;
  float top = 0;
  for (int64_t col = 0; col < x.cols; col += kInputPiece)
    top = std::max(top, read_piece(x, token, col, piece));
  return top;
}

}  // namespace

void quantize_input(const InputQuantizer& q) {
  const bool large = q.x.rows * q.x.cols > 1 << 15;
  if (q.measures_input()) {
#pragma omp parallel for if (large)
    for (int64_t token = 0; token < q.x.rows; ++token)
      raise_to(q.input_max(), bits_of(token_max(q.x, token)));
  }
#pragma omp parallel for if (large)
  for (int64_t token = 0; token < q.x.rows; ++token) {
    const float outer = q.token_scale(q.measures_tokens() ? token_max(q.x, token) : 0);
    for (int64_t col = 0; col < q.x.cols;) {
      InputPiece piece;
      const float top = read_piece(q.x, token, col, piece);
      for (InputRun& run : piece) q.write_any(token, col, run, outer, top), col += kInputRun;
    }
  }
}

}  // namespace nybble::cpu
