#include "support.h"

#include <algorithm>
#include <cmath>

namespace nybble::test {
namespace {

/// Only missing hardware excuses a test, and such a reason starts with "needs".
struct SkipAudit : testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& test) override {
    for (int i = 0, parts = test.result()->total_part_count(); i < parts; ++i) {
      const testing::TestPartResult part = test.result()->GetTestPartResult(i);
      if (part.skipped() && !std::string_view(part.message()).starts_with("needs "))
        ADD_FAILURE() << "skipped for another reason than hardware: " << part.message();
    }
  }
};

[[maybe_unused]] const bool kAudited =
    (testing::UnitTest::GetInstance()->listeners().Append(new SkipAudit), true);

/// A HostWeight's arrays on a device.
struct DeviceWeight {
  Buffer codes, block_scales, row_scales;
  MutableWeight view;

  DeviceWeight(const HostWeight& host, const Device& device)
      : codes(upload(host.codes, device)),
        block_scales(upload(host.block_scales, device)),
        row_scales(upload(host.row_scales, device)),
        view{host.shape, codes.data(), block_scales.data(), row_scales.data(), host.divide} {}

  /// For output: anything that is left unwritten reads as NaN.
  DeviceWeight(const WeightShape& shape, const Device& device) : DeviceWeight(HostWeight(shape), device) {
    codes.fill(0xFF), block_scales.fill(0xFF), row_scales.fill(0xFF);
  }

  HostWeight to_host(const Weight& written) const {
    HostWeight host(view.shape);
    host.codes = download(codes), host.block_scales = download(block_scales);
    row_scales.copy_to(host.row_scales.data(), row_scales.size());
    host.divide = written.row_scales_divide;
    return host;
  }
};

}  // namespace

int64_t uniform(Rng& rng, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(rng() % (high - low + 1));
}

Dense::Dense(DType dtype, int64_t rows, int64_t cols, int64_t gap, int64_t offset)
    : dtype(dtype),
      rows(rows),
      cols(cols),
      stride(cols + gap),
      offset(offset),
      bytes((offset + rows * stride) * size_of(dtype), 0xFF) {}

Dense& Dense::randomize(Rng& rng, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  for (int64_t i = 0; i < rows * cols; ++i) set(i / cols, i % cols, normal(rng));
  return *this;
}

Dense& Dense::fill(float value) {
  for (int64_t i = 0; i < rows * cols; ++i) set(i / cols, i % cols, value);
  return *this;
}

float Dense::at(int64_t row, int64_t col) const {
  float value = 0;
  read_floats(view(), row, col, 1, &value);
  return value;
}

void Dense::set(int64_t row, int64_t col, float value) {
  write_floats(view_of(bytes.data()), row, col, 1, &value);
}

MutableMatrix Dense::view_of(void* copy) const {
  return {static_cast<char*>(copy) + offset * size_of(dtype), dtype, rows, cols, stride};
}

Matrix Dense::view() const { return {bytes.data() + offset * size_of(dtype), dtype, rows, cols, stride}; }

HostWeight::HostWeight(const WeightShape& shape)
    : shape(shape),
      codes(weight_sizes(shape).codes),
      block_scales(weight_sizes(shape).block_scales, shape.format == Format::nvfp4 ? 0x38 : 127),
      row_scales(shape.rows, 1) {
  if (shape.format != Format::fp8_block) return;
  for (int64_t i = 0; i < scale_rows(shape) * scale_cols(shape); ++i) store(block_scales.data(), i, 1.F);
}

HostWeight& HostWeight::randomize(Rng& rng) {
  const bool fp4 = is_fp4(shape.format);
  for (uint8_t& code : codes) {
    do {
      code = static_cast<uint8_t>(rng());
    } while (!fp4 && is_nan_e4m3(code));
  }
  std::uniform_real_distribution<float> near_one(0.25, 2);
  for (int64_t i = 0; i < scale_rows(shape) * scale_cols(shape); ++i) {
    if (shape.format == Format::fp8_block) {
      store(block_scales.data(), i, near_one(rng));
    } else {
      block_scales[i] =
          static_cast<uint8_t>(is_mx(shape.format) ? uniform(rng, 124, 128) : uniform(rng, 0x28, 0x47));
    }
  }
  divide = rng() % 2 == 0;
  const float typical = fp4 ? 0.25F : 0.005F;
  for (float& scale : row_scales) scale = near_one(rng) * (divide ? 1 / typical : typical);
  return *this;
}

bool HostWeight::operator==(const HostWeight& other) const {
  return codes == other.codes && block_scales == other.block_scales && row_scales == other.row_scales &&
         divide == other.divide;
}

Bytes download(const Buffer& buffer) {
  Bytes bytes(buffer.size());
  buffer.copy_to(bytes.data(), bytes.size());
  return bytes;
}

HostWeight quantize_on(const Device& device, const Dense& source, Format format,
                       const QuantizeOptions& options) {
  const Buffer values = upload(source.bytes, device);
  const DeviceWeight out(WeightShape{format, source.rows, source.cols}, device);
  return out.to_host(quantize(source.view_of(values.data()), out.view, device, options));
}

Dense dequantize_on(const Device& device, const HostWeight& weight, DType dtype) {
  Dense out(dtype, weight.shape.rows, weight.shape.cols, 3);
  const Buffer values = upload(out.bytes, device);
  dequantize(DeviceWeight(weight, device).view, out.view_of(values.data()), device);
  out.bytes = download(values);
  return out;
}

OwnedPacked pack_on(const Device& device, const HostWeight& weight) {
  Buffer buffer(weight_sizes(weight.shape).packed, device);
  buffer.fill(0xFF);
  const PackedWeight packed = pack(DeviceWeight(weight, device).view, buffer.data(), device);
  return {std::move(buffer), packed};
}

HostWeight unpack_on(const Device& device, const PackedWeight& packed) {
  const DeviceWeight out(packed.shape, device);
  return out.to_host(unpack(packed, out.view, device));
}

}  // namespace nybble::test
