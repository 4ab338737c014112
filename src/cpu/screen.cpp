// A head's screen on the CPU.
#include "backend/choose/screen.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/operations.h"
#include "cpu/tile.h"
#include "cpu/wide.h"
#include "formats/slices.h"

namespace nybble::cpu {
namespace {

/// Leaves a row in units of its step, which it returns.
float read_in_steps(const Matrix& matrix, int64_t row, float largest_code, std::vector<float>& values) {
  read_floats(matrix, row, 0, matrix.cols, values.data());
  uint32_t largest = 0;
  for (const float value : values) largest = greater(largest, magnitude_bits(value));
  const float step = screen_step(largest, largest_code), inverse = 1 / step;
  for (float& value : values) value *= inverse;
  return step;
}

void add_atom(const int8_t* codes, const int16_t* input, int64_t* dots) {
  for (int64_t r = 0; r < kAtomRows; ++r) {
    int32_t sum = 0;
    NYBBLE_VECTOR_LOOP
    for (int k = 0; k < kAtomCols; ++k) sum += int16_t{codes[r * kAtomCols + k]} * input[k];
    dots[r] += sum;
  }
}

/// Writes the upper bounds. Returns the rank of each strip's highest lower bound, as [tokens][strips].
std::vector<uint32_t> bound_logits(const ScreenedProduct& job) {
  const Screen& screen = job.screen;
  const int64_t tokens = job.x.rows, cols = job.x.cols, strips = screen.strips();
  std::vector<float> values(cols);
  std::vector<int16_t> codes(tokens * cols);
  ScreenInput inputs[kScreenTokens];
  for (int64_t i = 0; i < tokens; ++i) {
    const float step = read_in_steps(job.x, i, kMaxScreenInput, values);
    inputs[i] = ScreenInput::of(step, dot(values.data(), values.data(), cols));
    std::ranges::transform(values, &codes[i * cols], screen_code);
  }
  std::vector<uint32_t> maxima(tokens * strips);
  for_each_wide(strips, tokens * screen.code_bytes(), [&](int64_t strip) {
    const auto first = static_cast<int>(strip * kAtomRows);
    const int rows = std::min(kAtomRows, static_cast<int>(screen.head.rows) - first);
    int64_t dots[kScreenTokens][kAtomRows];
    memset(dots, 0, tokens * sizeof dots[0]);
    for (int64_t col = 0; col < cols; col += kAtomCols) {
      const int8_t* atom = screen.code(first, col);
      for (int at = 0; at < Screen::kAtomBytes; at += 64) __builtin_prefetch(atom + 4096 + at);
      for (int64_t i = 0; i < tokens; ++i) add_atom(atom, &codes[i * cols + col], dots[i]);
    }
    for (int i = 0; i < tokens; ++i) {
      float uppers[kAtomRows];
      uint32_t highest = 0;
      for (int r = 0; r < rows; ++r) {
        const LogitBounds bounds = screen.rows()[first + r].bounds(job.y.dtype, dots[i][r], inputs[i]);
        uppers[r] = bounds.upper,
        highest = greater(highest, job.is_seen(i, first + r) ? 0 : bounds.lower_rank);
      }
      write_floats(job.y, i, first, rows, uppers), maxima[i * strips + strip] = highest;
    }
  });
  return maxima;
}

std::vector<int> undecided_rows(const ScreenedProduct& job, std::vector<uint32_t> maxima) {
  const int64_t strips = job.screen.strips();
  uint32_t floors[kScreenTokens] = {};
  for (int64_t i = 0; i < job.x.rows && job.top_k <= strips; ++i) {
    const std::span own(&maxima[i * strips], strips);
    std::ranges::nth_element(own, own.end() - job.top_k), floors[i] = own[strips - job.top_k];
  }
  std::vector<int> rows;
  for (int row = 0; row < job.y.cols; ++row) {
    bool is_needed = false;
    for (int i = 0; i < job.x.rows; ++i) is_needed |= job.needs(i, row, floors[i]);
    if (is_needed) rows.push_back(row);
  }
  return rows;
}

}  // namespace

void make_screen(const Screen& screen) {
  const Matrix& head = screen.head;
  for_each_wide(screen.strips(), 4 * screen.code_bytes(), [&](int64_t strip) {
    std::vector<float> values(head.cols), errors(head.cols);
    for (int64_t row = strip * kAtomRows; row < std::min((strip + 1) * kAtomRows, head.rows); ++row) {
      const float step = read_in_steps(head, row, kMaxScreenCode, values);
      for (int64_t col = 0; col < head.cols; col += kAtomCols) {
        int8_t codes[kAtomCols];
        for (int k = 0; k < kAtomCols; ++k) {
          const int code = screen_code(values[col + k]);
          codes[k] = static_cast<int8_t>(code), errors[col + k] = values[col + k] - static_cast<float>(code);
        }
        memcpy(screen.code(row, col), codes, sizeof codes);
      }
      screen.rows()[row] =
          ScreenRow::of(step, dot(values.data(), values.data(), head.cols),
                        dot(errors.data(), errors.data(), head.cols), static_cast<int>(head.cols));
    }
  });
}

/// A row's sum does not depend on its neighbours, so a few are gathered into a matrix of their own.
void multiply_screened(const ScreenedProduct& job) {
  const Matrix& head = job.screen.head;
  const std::vector<int> rows = undecided_rows(job, bound_logits(job));
  const auto count = std::ssize(rows);
  const bool are_many = count > head.rows / 8;
  *job.screen.undecided() += are_many ? head.rows : count;
  if (are_many) return add_dense_product(job.x, head, {}, job.y);
  const int64_t row_bytes = head.cols * size_of(head.dtype);
  std::vector<std::byte> weights(count * row_bytes);
  std::vector<float> logits(job.x.rows * count);
  for (int64_t i = 0; i < count; ++i)
    memcpy(&weights[i * row_bytes], element_address(head, rows[i], 0), row_bytes);
  add_dense_product(job.x, {weights.data(), head.dtype, count, head.cols}, {},
                    {logits.data(), DType::f32, job.x.rows, count});
  for (int64_t i = 0; i < std::ssize(logits); ++i)
    write_floats(job.y, i / count, rows[i % count], 1, &logits[i]);
}

}  // namespace nybble::cpu
