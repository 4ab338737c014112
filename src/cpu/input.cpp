// Quantising an input.
#include <algorithm>

#include "cpu/int8.h"
#include "cpu/operations.h"
#include "cpu/wide.h"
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

template <DType kType>
void write_int8_token(const InputQuantizer& q, int64_t token) {
  store(q.out + q.layout.token_scales(), token, q.token_scale(0));
  const Matrix x{q.x.data, kType, q.x.rows, q.x.cols, q.x.stride};
  const MutableMatrix out{q.out, kType, q.x.rows, padded_channels(q.x.cols)};
  for (int64_t col = 0; col < q.x.cols; col += kInputPiece) {
    float values[kInputPiece];
    const int64_t count = std::min<int64_t>(kInputPiece, q.x.cols - col);
    read_floats(x, token, col, count, values);
    std::fill(values + count, values + kInputPiece, 0);
    round_to_int8(values, kType);
    write_floats(out, token, col, kInputPiece, values);
  }
}

}  // namespace

void quantize_input(const InputQuantizer& q) {
  const int64_t tokens = q.x.rows, work = 8 * tokens * q.x.cols;
  if (q.layout.mode == Activations::int8) {
    return for_each_wide(tokens, work, [&](int64_t token) {
      with_dtype(q.x.dtype, [&](auto type) { write_int8_token<decltype(type)::value>(q, token); });
    });
  }
  if (q.measures_input())
    for_each_wide(tokens, work,
                  [&](int64_t token) { raise_to(q.input_max(), bits_of(token_max(q.x, token))); });
  for_each_wide(tokens, work, [&](int64_t token) {
    const float outer = q.token_scale(q.measures_tokens() ? token_max(q.x, token) : 0);
    for (int64_t col = 0; col < q.x.cols;) {
      InputPiece piece;
      const float top = read_piece(q.x, token, col, piece);
      for (InputRun& run : piece) q.write_any(token, col, run, outer, top), col += kInputRun;
    }
  });
}

}  // namespace nybble::cpu
