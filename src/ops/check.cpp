// Comparing live calls with the reference.
#include <algorithm>
#include <cmath>
#include <map>

#include "formats/slices.h"
#include "ops/buffer.h"
#include "ops/input.h"
#include "ops/linear.h"
#include "ops/passes.h"
#include "ops/validate.h"
#include "quant/reference.h"
#include "quant/repack.h"
#include "support/warn.h"

namespace nybble {
namespace {

constexpr int64_t kSampledTokens = 8, kSampledStrips = 32;

using Bytes = std::vector<std::byte>;

void fetch(void* to, const void* from, int64_t offset, size_t bytes, const Device& device) {
  copy_bytes(to, static_cast<const std::byte*>(from) + offset, bytes, device);
}

/// Points `matrix` at a copy on the host.
Bytes fetch(Matrix& matrix, const Device& device) {
  Bytes bytes(((matrix.rows - 1) * matrix.stride + matrix.cols) * size_of(matrix.dtype));
  fetch(bytes.data(), matrix.data, 0, bytes.size(), device);
  matrix.data = bytes.data();
  return bytes;
}

std::vector<float> row_of(const Matrix& matrix, int64_t row) {
  std::vector<float> values(matrix.cols);
  read_floats(matrix, row, 0, matrix.cols, values.data());
  return values;
}

/// Evenly spaced, with the first and the last.
std::vector<int64_t> sample_of(int64_t count, int64_t most) {
  std::vector<int64_t> chosen(std::min(count, most));
  for (int64_t i = 1; i < std::ssize(chosen); ++i) chosen[i] = i * (count - 1) / (std::ssize(chosen) - 1);
  return chosen;
}

std::vector<int64_t> finite_nonzero_tokens(const Matrix& x) {
  std::vector<int64_t> usable, chosen;
  for (int64_t token = 0; token < x.rows; ++token) {
    uint32_t top = 0;
    for (const float value : row_of(x, token)) top = std::max(top, magnitude_bits(value));
    if (top > 0 && top < kInfBits) usable.push_back(token);
  }
  for (const int64_t i : sample_of(std::ssize(usable), kSampledTokens)) chosen.push_back(usable[i]);
  return chosen;
}

/// One strip of the weight, as a packed weight on the host.
Bytes fetch_strip(const PackedWeight& weight, int64_t strip, const WeightShape& part, const Device& device) {
  const PackedLayout from(weight.shape), to(part);
  Bytes bytes(to.bytes());
  fetch(bytes.data(), weight.data, from.atom(strip, 0), to.factors(), device);
  for (const auto array : {&PackedLayout::factors, &PackedLayout::row_scales, &PackedLayout::notes}) {
    static_assert(sizeof(RowNote) == 4);
    fetch(bytes.data() + (to.*array)(), weight.data, (from.*array)() + strip * kAtomRows * 4,
          size_t{kAtomRows} * 4, device);
  }
  return bytes;
}

/// The error of some results against their FP64 products.
class Comparison {
 public:
  /// Takes tokens of the input, each times its scale if there are any.
  Comparison(const Matrix& x, const std::vector<int64_t>& tokens, const float* scales) {
    for (const int64_t token : tokens) {
      for (const float value : row_of(x, token))
        x_.push_back(scales != nullptr ? value * scales[token] : value);
    }
  }

  /// `found` is [tokens][rows of the strip].
  void add(const PackedWeight& strip, const Matrix& bias, const std::vector<float>& found) {
    const WeightSizes sizes = weight_sizes(strip.shape);
    Bytes codes(sizes.codes), block_scales(sizes.block_scales), row_scales(sizes.row_scales);
    const Weight weight = unpack(strip, {strip.shape, codes.data(), block_scales.data(), row_scales.data()});
    const int64_t cols = strip.shape.cols;
    const ReferenceProduct exact =
        reference_linear(weight, {x_.data(), DType::f32, std::ssize(x_) / cols, cols}, bias);
    for (size_t i = 0; i < found.size(); ++i) {
      error_ += std::pow(found[i] - exact.values[i], 2), size_ += std::pow(exact.values[i], 2);
    }
  }

  double relative_error() const {
    return std::isnan(error_) ? INFINITY : error_ == 0 ? 0 : std::sqrt(error_ / size_);
  }

 private:
  std::vector<float> x_;
  double error_ = 0, size_ = 0;
};

}  // namespace

std::optional<LinearError> check_linear(const LinearArgs& args) {
  plan_linear(args);
  if (args.x.rows == 0 || args.x.data == nullptr || backend_of(args.device).capture(args.device)) return {};
  check_pointer("the packed weight", args.weight.data, 16);
  check_pointer("the output", args.y.data);
  Matrix x = args.x, y = args.y, bias = args.bias;
  const Bytes held[] = {fetch(x, args.device), fetch(y, args.device),
                        bias.data != nullptr ? fetch(bias, args.device) : Bytes()};
  const std::vector<int64_t> tokens = finite_nonzero_tokens(x);
  if (tokens.empty()) return {};

  Comparison total(x, tokens, nullptr), kernel = total;
  if (quantizes(args)) {
    const InputLayout layout{InputForm::wide, args.activations.mode, x.dtype, x.rows, x.cols};
    Bytes rounded(layout.bytes());
    quantize_into(x, layout, args.activations.scale, rounded.data(), Device::cpu());
    kernel = {{rounded.data(), x.dtype, x.rows, x.cols, padded_channels(x.cols)},
              tokens,
              reinterpret_cast<const float*>(rounded.data() + layout.token_scales())};
  }
  for (const int64_t strip : sample_of(PackedLayout(args.weight.shape).strips, kSampledStrips)) {
    const int64_t first = strip * kAtomRows, rows = std::min<int64_t>(kAtomRows, y.cols - first);
    const WeightShape shape{args.weight.shape.format, rows, x.cols}, in_fp8{Format::fp8, rows, x.cols};
    const Bytes stored = fetch_strip(args.weight, strip, shape, args.device);
    const Matrix its_bias = bias.data != nullptr ? column_slice(bias, first, rows) : Matrix{};
    std::vector<float> found(tokens.size() * rows);
    for (size_t i = 0; i < tokens.size(); ++i) read_floats(y, tokens[i], first, rows, &found[i * rows]);

    PackedWeight weight{shape, stored.data()};
    total.add(weight, its_bias, found);
    Bytes folded(rounds_weight(args) ? PackedLayout(in_fp8).bytes() : 0);
    if (rounds_weight(args)) {
      run_pass(FoldWeightPass{weight, reinterpret_cast<char*>(folded.data())}, kAtomRows,
               PackedLayout(shape).columns, Device::cpu());
      weight = {in_fp8, folded.data()};
    }
    kernel.add(weight, its_bias, found);
  }
  return LinearError{kernel.relative_error(), total.relative_error()};
}

void check_if_asked(const LinearArgs& args) {
  static const bool kWanted = std::getenv("NYBBLE_CHECK") != nullptr;
  if (!kWanted) return;
  const std::optional<LinearError> error = check_linear(args);
  const auto [format, rows, cols] = args.weight.shape;
  const std::string layer = formatted("{} {} x {} at {}", name(format), rows, cols, args.weight.data);
  if (!error) return say_once(layer + ": a call is unchecked");
  static std::mutex mutex;
  static std::map<std::string, LinearError> worst;
  const std::lock_guard lock(mutex);
  const auto [entry, first] = worst.emplace(layer, *error);
  LinearError& said = entry->second;
  if (!first && error->kernel <= 2 * said.kernel && error->total <= 2 * said.total) return;
  said = {std::max(said.kernel, error->kernel), std::max(said.total, error->total)};
  say_once(formatted("{}, {} tokens: kernel error {:.2e}, total error {:.2e}", layer, args.x.rows,
                     error->kernel, error->total));
}

}  // namespace nybble
