// A libFuzzer target for everything that reads a checkpoint; scripts/fuzz builds and runs it.
//
// An input that starts with '{' describes a folder, so that a mutation can change a type, a shape or a config
// and still leave a valid container:
//
//   {"files": {<name>: <JSON>}, "metadata": {...}, "tensors": {<name>: [<dtype>, <shape>]}} \0 <bytes>
//
// The bytes, repeated, fill the tensors. Any other input is a safetensors file.
#include <unistd.h>

#include <fstream>

#include "../cpp/checkpoint/samples.h"
#include "checkpoint/dialects/dialect.h"
#include "checkpoint/jobs/verify.h"

namespace nybble::test {
namespace {

constexpr size_t kMaxBytes = 1 << 18;
constexpr const char* kFiles[] = {"config.json", "hf_quant_config.json", "quantization.json", "nybble.json",
                                  "model.safetensors.index.json"};

const fs::path& scratch() {
  static const fs::path kPath = fmt::format("/dev/shm/nybble-fuzz-{}", getpid());
  return kPath;
}

std::string safetensors_of(const Json& description, std::string_view filling) {
  Json header{{"__metadata__", object_in(description, "metadata")}};
  std::string data;
  for (const auto& item : object_in(description, "tensors").items()) {
    if (!std::ranges::all_of(item.value().at(1), &Json::is_number_integer)) fail("not a shape");
    const TensorSpec spec{item.key(), item.value().at(0), item.value().at(1)};
    const auto large = [](int64_t size) { return size < 0 || size > 4096; };
    if (spec.shape.size() > 4 || std::ranges::any_of(spec.shape, large) ||
        data.size() + spec.bytes() > kMaxBytes)
      fail("too large");
    const size_t begin = data.size(), end = begin + spec.bytes();
    header[spec.name] = {{"dtype", spec.dtype}, {"shape", spec.shape}, {"data_offsets", {begin, end}}};
    // Indices count up, or hardly any table of rotations would be valid.
    const bool indices = spec.dtype == "I16" || spec.dtype == "I64";
    for (uint64_t i = 0; data.size() < end; ++i) {
      const uint64_t index = i % kRotationGroup + (filling.size() == 1 ? filling[0] : 0);
      data += indices ? std::string_view(reinterpret_cast<const char*>(&index), spec.dtype == "I16" ? 2 : 8)
                      : filling;
    }
    data.resize(end);
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + text + data;
}

void make_folder(std::string_view input, const fs::path& folder) {
  const size_t end = std::min(input.find('\0'), input.size());
  const Json description = parse_json_object(input.substr(0, end));
  const fs::path shard = folder / "model.safetensors";
  write_file(shard,
             safetensors_of(description, input.substr(end).size() > 1 ? input.substr(end + 1) : "\x38"));
  for (const char* name : kFiles) {
    Json json = member(member(description, "files"), name);
    for (const char* key : {"files", "checksums"}) {
      if (member(json, key) == true) json[key] = checksums_of({shard});
    }
    if (!json.is_null()) write_file(folder / name, json.dump());
  }
}

void exercise(const fs::path& folder, size_t choice) {
  const Checkpoint checkpoint(folder);
  verify(checkpoint, &checkpoint);
  const RewriteOptions options{.dialect = std::string(dialects()[choice % dialects().size()]->name)};
  convert_checkpoint(checkpoint, scratch() / "out", {.requantize = true}, options);
}

/// Each sample in each dialect that holds it, in both kinds of input.
void write_seeds(const fs::path& corpus) {
  for (const Sample& sample : samples(1)) {
    for (const std::string_view dialect : sample.dialects) {
      const fs::path folder = scratch() / "seed", seed = corpus / fmt::format("{}-{}", sample.name, dialect);
      const Checkpoint checkpoint =
          write_layers(folder, {sample.layers[0]}, {.dialect = std::string(dialect), .overwrite = true});
      const Safetensors file = parse_safetensors(checkpoint.shards.begin()->second.bytes());
      Json description{{"metadata", file.metadata}};
      for (const Tensor& tensor : file.tensors)
        description["tensors"][tensor.name] = {tensor.dtype, tensor.shape};
      for (const char* name : kFiles) {
        if (!checkpoint.has_file(name)) continue;
        Json& json = description["files"][name] = read_json_object(folder / name);
        for (const char* key : {"files", "checksums"}) {
          if (json.contains(key)) json[key] = true;
        }
      }
      std::ofstream(seed) << description << '\0' << "\x38\x31\x22\x3C";
      description["tensors"] = {{"a", {"U8", {2, 3}}}, {"b", {"F32", Json::array()}}};
      std::ofstream(seed.string() + ".safetensors") << safetensors_of(description, "x");
    }
  }
}

}  // namespace
}  // namespace nybble::test

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  if (const char* corpus = std::getenv("NYBBLE_FUZZ_SEEDS")) nybble::test::write_seeds(corpus);
  return 0;
}

/// Only our own Error may leave the library.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace nybble;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const fs::path folder = test::scratch() / "in";
  try {
    if (!input.starts_with('{')) {
      parse_safetensors(input);
      return 0;
    }
    fs::create_directories(folder);
    try {
      test::make_folder(input, folder);
    } catch (const Json::exception&) {
      throw Error("not a description");
    }
    test::exercise(folder, std::hash<std::string_view>()(input));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  fs::remove_all(test::scratch());
  return 0;
}
// NOLINTEND(readability-identifier-naming)
