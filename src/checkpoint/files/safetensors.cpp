#include "checkpoint/files/safetensors.h"

#include <algorithm>

#include "checkpoint/files/json.h"
#include "formats/elements.h"
#include "support/fail.h"

namespace nybble {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr size_t kMaxRank = 64;
constexpr uint64_t kMaxElements = uint64_t{1} << 56;  // Keeps a count of bits within 63 bits.

int bits_per_element(const std::string& dtype) {
  static const std::map<std::string, int> kBits{
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6},     {"BOOL", 8},        {"U8", 8},   {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8},     {"U16", 16},        {"I16", 16}, {"F16", 16},
      {"BF16", 16},   {"U32", 32},    {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"I32", 32}, {"F32", 32},
      {"U64", 64},    {"I64", 64},    {"F64", 64},        {"C64", 64}};
  const auto found = kBits.find(dtype);
  if (found == kBits.end()) fail("expected a safetensors dtype, found '{}'", dtype);
  return found->second;
}

std::vector<uint64_t> unsigned_array(const Json& entry, const char* key) {
  const auto found = entry.find(key);
  if (found == entry.end() || !found->is_array() || !std::ranges::all_of(*found, &Json::is_number_unsigned)) {
    fail("expected '{}' to be an array of unsigned integers", key);
  }
  return found->get<std::vector<uint64_t>>();
}

Tensor parse_entry(const std::string& name, const Json& entry, std::string_view data) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    fail("expected an object with a 'dtype' string");
  }
  Tensor tensor{{name, entry["dtype"].get<std::string>(), {}}};
  uint64_t room = kMaxElements;
  for (const uint64_t size : unsigned_array(entry, "shape")) {
    if (size > room || tensor.shape.size() == kMaxRank) {
      fail("expected at most 2^56 elements in {} dimensions, found shape {}", kMaxRank,
           brief(entry["shape"]));
    }
    room /= std::max<uint64_t>(size, 1);
    tensor.shape.push_back(static_cast<int64_t>(size));
  }
  const std::vector<uint64_t> range = unsigned_array(entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1] || range[1] - range[0] != tensor.bytes()) {
    fail("expected data_offsets that span {} bytes for {}, found {}", tensor.bytes(), tensor.type_and_shape(),
         brief(entry["data_offsets"]));
  }
  if (range[1] > data.size()) {
    fail("expected data up to byte {}, found {}: is the file truncated?", range[1], data.size());
  }
  tensor.data = data.data() + range[0];
  return tensor;
}

/// The first element whose bits, without the sign, are above `infinity`; or `count`.
template <class Bits>
int64_t first_nan(const char* data, int64_t count, Bits infinity) {
  constexpr int64_t kPiece = 1 << 16;
  const auto magnitude = [data](int64_t i) {
    return static_cast<Bits>(load<Bits>(data, i) & std::numeric_limits<Bits>::max());
  };
  int64_t first = count;
#pragma omp parallel for reduction(min : first) if (count > 16 * kPiece)
  for (int64_t begin = 0; begin < count; begin += kPiece) {
    const int64_t end = std::min(begin + kPiece, count);
    Bits largest = 0;  // No early exit, so that the loop vectorises.
    for (int64_t i = begin; i < end; ++i) largest = std::max(largest, magnitude(i));
    for (int64_t i = begin; largest > infinity && i < end; ++i)
      first = magnitude(i) > infinity ? std::min(first, i) : first;
  }
  return first;
}

}  // namespace

void Tensor::check_no_nan() const {
  const int64_t count = elements();
  const int64_t first = dtype == "BF16"  ? first_nan<int16_t>(data, count, 0x7F80)
                        : dtype == "F16" ? first_nan<int16_t>(data, count, 0x7C00)
                        : dtype == "F32" ? first_nan<int32_t>(data, count, 0x7F800000)
                        : dtype == "F64" ? first_nan<int64_t>(data, count, int64_t{0x7FF} << 52)
                                         : count;
  if (first < count) fail("{}: expected numbers, found NaN at element {}", name, first);
}

int64_t TensorSpec::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

size_t TensorSpec::bytes() const { return ceil_div(elements() * bits_per_element(dtype), 8); }

std::optional<DType> TensorSpec::float_type() const {
  for (const DType type : {DType::f32, DType::f16, DType::bf16}) {
    if (dtype == safetensors_name(type)) return type;
  }
  return {};
}

std::string TensorSpec::type_and_shape() const { return formatted("{} {}", dtype, shape); }

std::string safetensors_name(DType dtype) {
  return dtype == DType::f32 ? "F32" : dtype == DType::f16 ? "F16" : "BF16";
}

std::vector<float> Tensor::floats() const {
  const bool exponents = dtype == "U8" || dtype == "F8_E8M0";
  if (!float_type() && !exponents && dtype != "F64")
    fail("{}: expected floats, found {}", name, type_and_shape());
  const int64_t count = elements();
  std::vector<float> values(count);
  if (const auto type = float_type()) {
    read_floats({data, *type, 1, count}, 0, 0, count, values.data());
    return values;
  }
  for (int64_t i = 0; i < count; ++i) {
    values[i] = exponents ? decode_e8m0(load<uint8_t>(data, i)) : static_cast<float>(load<double>(data, i));
  }
  return values;
}

std::vector<float> floats_at(const Tensor& tensor, int64_t first, int64_t count) {
  return Tensor{{tensor.name, tensor.dtype, {count}},
                tensor.data + tensor.bytes() / tensor.elements() * first}
      .floats();
}

std::vector<int64_t> Tensor::integers() const {
  const int bits = bits_per_element(dtype);
  if (dtype[0] != 'I' || bits == 8) fail("{}: expected I16, I32 or I64, found {}", name, type_and_shape());
  std::vector<int64_t> values(elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = bits == 16   ? load<int16_t>(data, i)
                : bits == 32 ? load<int32_t>(data, i)
                             : load<int64_t>(data, i);
  }
  return values;
}

Tensor Tensor::of(const TensorSpec& spec, std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return {spec, owner->data(), owner};
}

Tensor Tensor::of(const TensorSpec& spec, const std::vector<float>& values) {
  std::string bytes(spec.bytes(), '\0');
  const int64_t count = spec.elements();
  write_floats({bytes.data(), spec.float_type().value(), 1, count}, 0, 0, count, values.data());
  return of(spec, std::move(bytes));
}

Tensor Tensor::of(const TensorSpec& spec, const std::vector<int64_t>& values) {
  std::string bytes;
  const int size = bits_per_element(spec.dtype) / 8;
  for (const int64_t& value : values) bytes.append(reinterpret_cast<const char*>(&value), size);
  return of(spec, std::move(bytes));
}

Safetensors parse_safetensors(std::string_view file) {
  refuse_lfs_pointer(file);
  if (file.size() < 10 || file[8] != '{') {
    fail("expected safetensors, found {} bytes with no header{}", file.size(),
         file.starts_with("PK") || file.starts_with("\x80") ? " (pickled weights are never read)" : "");
  }
  const auto header_bytes = load<uint64_t>(file.data());
  if (header_bytes > std::min<uint64_t>(kMaxHeaderBytes, file.size() - 8)) {
    fail("expected a header within the file's {} bytes and under 100 MB, found a length of {}", file.size(),
         header_bytes);
  }
  const Json header = parse_json_object(file.substr(8, header_bytes), true);
  const std::string_view data = file.substr(8 + header_bytes);

  std::vector<Tensor> tensors;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    tensors.push_back(naming(item.key(), [&] { return parse_entry(item.key(), item.value(), data); }));
  }
  std::ranges::sort(tensors, {}, [](const Tensor& t) { return std::pair(t.data, t.elements() > 0); });
  const char* next = data.data();
  for (const Tensor& tensor : tensors) {
    if (tensor.data != next) {
      fail("{}: expected its data at byte {}, found it at {}: tensors may not overlap or leave gaps",
           tensor.name, next - data.data(), tensor.data - data.data());
    }
    next += tensor.bytes();
  }
  if (next != data.data() + data.size()) {
    fail("expected {} bytes of data, found {}", next - data.data(), data.size());
  }
  Metadata metadata;
  const Json& strings = object_in(header, "__metadata__");
  for (const auto& item : strings.items()) metadata[item.key()] = text_in(strings, item.key());
  return {std::move(tensors), std::move(metadata)};
}

SafetensorsWriter::SafetensorsWriter(const fs::path& folder,
                                     const std::vector<std::vector<TensorSpec>>& groups, size_t shard_bytes,
                                     Metadata metadata, const std::string& stem)
    : metadata_(std::move(metadata)) {
  metadata_["format"] = "pt";
  std::vector<std::vector<TensorSpec>> shards(1);
  size_t total = 0, in_shard = 0;
  for (const auto& group : groups) {
    size_t bytes = 0;
    for (const TensorSpec& tensor : group) bytes += tensor.bytes();
    if (in_shard > 0 && in_shard + bytes > shard_bytes) shards.emplace_back(), in_shard = 0;
    shards.back().insert(shards.back().end(), group.begin(), group.end());
    in_shard += bytes, total += bytes;
  }
  // Some file systems report no size at all.
  if (const fs::space_info space = fs::space(folder); space.capacity > 0 && space.free < total) {
    fail("{}: expected room for {} bytes, found {} free", folder.string(), total, space.available);
  }
  if (shards.size() == 1) {
    start_shard(folder / (stem + ".safetensors"), shards[0]);
    return;
  }
  Json index{{"metadata", {{"total_size", total}}}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = formatted("{}-{:05}-of-{:05}.safetensors", stem, i + 1, shards.size());
    for (const TensorSpec& tensor : shards[i]) index["weight_map"][tensor.name] = file;
    start_shard(folder / file, shards[i]);
  }
  write_json(folder / (stem + ".safetensors.index.json"), index);
}

void SafetensorsWriter::start_shard(const fs::path& path, std::vector<TensorSpec> tensors) {
  // Wider types first, after a header padded to 8 bytes: then every tensor is aligned.
  std::ranges::sort(tensors, {},
                    [](const TensorSpec& t) { return std::pair(-bits_per_element(t.dtype), t.name); });
  Json header{{"__metadata__", metadata_}};
  size_t offset = 0;
  for (const TensorSpec& tensor : tensors) {
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = std::string(8, '\0') + header.dump();
  text.resize(round_up(text.size(), 8), ' ');
  store<uint64_t>(text.data(), 0, text.size() - 8);

  OutputFile& file = files_.emplace_back(shards_.emplace_back(path));
  file.write_at(0, text);
  offset = text.size();
  for (const TensorSpec& tensor : tensors) {
    if (!slots_.emplace(tensor.name, Slot{&file, offset, tensor.bytes(), 0}).second) {
      fail("{}: two tensors would be written under this name", tensor.name);
    }
    offset += tensor.bytes();
  }
}

void SafetensorsWriter::write(const std::string& name, size_t offset, const void* data, size_t bytes) {
  Slot& slot = slots_.at(name);
  if (offset + bytes > slot.size) fail("{}: expected {} bytes, found {}", name, slot.size, offset + bytes);
  slot.file->write_at(slot.begin + offset, {static_cast<const char*>(data), bytes});
  slot.written += bytes;
}

void SafetensorsWriter::finish() {
  for (const auto& [name, slot] : slots_) {
    if (slot.written != slot.size) fail("{}: expected {} bytes, found {}", name, slot.size, slot.written);
  }
  for (OutputFile& file : files_) file.finish();
}

}  // namespace nybble
