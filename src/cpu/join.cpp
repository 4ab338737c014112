// A Join on the CPU, a token at a time.
#include "backend/join.h"

#include <vector>

#include "cpu/operations.h"
#include "cpu/tile.h"
#include "cpu/wide.h"

namespace nybble::cpu {
namespace {

template <DType kType>
void join_token(const Join& job, int64_t token) {
  using Token = std::vector<float>;
  const int64_t cols = job.x.cols;
  const auto read = [&](const Matrix& matrix, int64_t row) {
    Token values(cols);
    read_floats(matrix, row, 0, cols, values.data());
    return values;
  };
  const auto through = [&](const Norm& norm, Token values) {
    if (norm.weight.data == nullptr) return values;
    const Token weights = read(norm.weight, 0);
    const float scale = inverse_rms(dot(values.data(), values.data(), cols), cols, norm.epsilon);
    for (int64_t k = 0; k < cols; ++k)
      values[k] = round_to(kType, normalised(norm.style, kType, values[k], weights[k], scale));
    return values;
  };
  Token update = through(job.terms[0].norm, read(job.terms[0].values, token));
  if (job.terms[1].values.data != nullptr) {
    const Token second = through(job.terms[1].norm, read(job.terms[1].values, token));
    const float share = job.second_share(token);
    for (int64_t k = 0; k < cols; ++k)
      update[k] = round_to(kType, update[k] + round_to(kType, second[k] * share));
  }
  update = through(job.post_norm, std::move(update));
  Token sum = read(job.x, token);
  const float scale = job.scale.data != nullptr ? float_at(job.scale, 0, 0) : 1;
  for (int64_t k = 0; k < cols; ++k) sum[k] = round_to(kType, round_to(kType, sum[k] + update[k]) * scale);
  write_floats(job.sum, token, 0, cols, sum.data());
  if (job.normed.data != nullptr)
    write_floats(job.normed, token, 0, cols, through(job.norm, std::move(sum)).data());
}

}  // namespace

void join(const Join& job) {
  with_dtype(job.x.dtype, [&](auto type) {
    for_each_wide(job.x.rows, 16 * job.x.rows * job.x.cols,
                  [&](int64_t token) { join_token<decltype(type)::value>(job, token); });
  });
}

}  // namespace nybble::cpu
