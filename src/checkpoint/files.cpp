#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "support/fail.h"

namespace nybble {
namespace {

[[noreturn]] void fail_system(const char* action, const fs::path& path) {
  fail("{}: cannot {}: {}", path.string(), action, std::strerror(errno));
}

/// Checks a document without building it, so that nothing recurses over a hostile one.
class JsonChecker : public nlohmann::json_sax<Json> {
 public:
  explicit JsonChecker(bool refuse_repeated_keys) : refuse_repeated_keys_(refuse_repeated_keys) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& key) override {
    if (refuse_repeated_keys_ && !keys_.back().insert(key).second) {
      fail("expected unique keys, found '{}' twice", key);
    }
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    fail("expected JSON: {}", error.what());
  }

 private:
  static constexpr size_t kMaxDepth = 64;

  bool enter() {
    if (keys_.size() == kMaxDepth) fail("expected JSON nested at most {} deep, found deeper", kMaxDepth);
    keys_.emplace_back();
    return true;
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  bool refuse_repeated_keys_;
  std::vector<std::set<std::string>> keys_;
};

/// Python writes and reads NaN and Infinity, and model configs hold them. They travel through our parser as
/// strings that begin with this character, and write_json() puts them back.
constexpr std::string_view kNonFiniteMark = "\\u0001";
constexpr std::string_view kNonFinite[] = {"-Infinity", "Infinity", "NaN"};

std::string quote_non_finite(std::string_view text) {
  std::string out;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto* word =
        std::ranges::find_if(kNonFinite, [&](auto w) { return !in_string && text.substr(i).starts_with(w); });
    if (word != std::end(kNonFinite)) {
      out += fmt::format("\"{}{}\"", kNonFiniteMark, *word);
      i += word->size() - 1;
      continue;
    }
    out += text[i];
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\' && i + 1 < text.size()) out += text[++i];
  }
  return out;
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  std::error_code error;
  size_ = fs::file_size(path, error);
  if (error) fail("{}: cannot read: {}", path.string(), error.message());
  if (size_ == 0) return;
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_system("open", path);
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  close(descriptor);
  if (address == MAP_FAILED) fail_system("map", path);
  data_.reset(static_cast<const char*>(address),
              [address, size = size_](const char*) { munmap(address, size); });
}

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_system("create", path_);
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write_at(size_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_system("write", path_);
    offset += written;
    bytes.remove_prefix(written);
  }
}

void OutputFile::finish() {
  if (fsync(descriptor_) != 0) fail_system("write", path_);
}

void write_file(const fs::path& path, std::string_view bytes) {
  OutputFile file(path);
  file.write_at(0, bytes);
  file.finish();
}

StagedFolder::StagedFolder(const fs::path& destination)
    : destination_(fs::weakly_canonical(fs::absolute(destination))) {
  if (!destination_.has_filename()) destination_ = destination_.parent_path();
  if (fs::exists(destination_) && !(fs::is_directory(destination_) && fs::is_empty(destination_))) {
    fail("{}: expected a new or empty folder to write to, found it in use", destination.string());
  }
  fs::create_directories(destination_.parent_path());
  do {
    path_ = destination_.parent_path() /
            fmt::format(".{}.partial-{:08x}", destination_.filename().string(), std::random_device()());
  } while (!fs::create_directory(path_));
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

void StagedFolder::commit() {
  if (rename(path_.c_str(), destination_.c_str()) != 0) {
    fail_system("move the finished folder here", destination_);
  }
  path_.clear();
}

Json parse_json_object(std::string_view text, bool refuse_repeated_keys) {
  JsonChecker checker(refuse_repeated_keys);
  Json::sax_parse(text, &checker);
  Json value = Json::parse(text);
  if (!value.is_object()) fail("expected a JSON object, found {}", value.type_name());
  return value;
}

Json read_json_object(const fs::path& path) {
  const MappedFile file(path);
  return naming(path.string(), [&] { return parse_json_object(quote_non_finite(file.bytes())); });
}

void write_json(const fs::path& path, const Json& value) {
  std::string text = value.dump(2) + "\n";
  for (const std::string_view word : kNonFinite) {
    const std::string quoted = fmt::format("\"{}{}\"", kNonFiniteMark, word);
    for (size_t at = 0; (at = text.find(quoted, at)) != std::string::npos;) {
      text.replace(at, quoted.size(), word);
    }
  }
  write_file(path, text);
}

}  // namespace nybble
