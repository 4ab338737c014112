#include "checkpoint/files/json.h"

#include <set>

#include <algorithm>
#include "support/fail.h"

namespace nybble {
namespace {

constexpr size_t kMaxJsonBytes = 100'000'000;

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
      out += formatted("\"{}{}\"", kNonFiniteMark, *word);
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

Json parse_json_object(std::string_view text, bool refuse_repeated_keys) {
  JsonChecker checker(refuse_repeated_keys);
  Json::sax_parse(text, &checker);
  Json value = Json::parse(text);
  if (!value.is_object()) fail("expected a JSON object, found {}", value.type_name());
  return value;
}

Json read_json_object(const fs::path& path) {
  const MappedFile file(path);
  return naming(path.string(), [&] {
    const std::string_view text = file.bytes();
    refuse_lfs_pointer(text);
    if (text.size() > kMaxJsonBytes) fail("expected under 100 MB of JSON, found {} bytes", text.size());
    return parse_json_object(quote_non_finite(text));
  });
}

void write_json(const fs::path& path, const Json& value) {
  std::string text = value.dump(2) + "\n";
  for (const std::string_view word : kNonFinite) {
    const std::string quoted = formatted("\"{}{}\"", kNonFiniteMark, word);
    for (size_t at = 0; (at = text.find(quoted, at)) != std::string::npos;) {
      text.replace(at, quoted.size(), word);
    }
  }
  write_file(path, text);
}

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

const Json& object_in(const Json& object, const std::string& key) {
  static const Json kEmpty = Json::object();
  const Json& value = member(object, key);
  if (!value.is_null() && !value.is_object())
    fail("expected '{}' to be an object, found {}", key, brief(value));
  return value.is_null() ? kEmpty : value;
}

std::string text_in(const Json& object, const std::string& key) {
  const Json& value = member(object, key);
  if (!value.is_null() && !value.is_string())
    fail("expected '{}' to be a string, found {}", key, brief(value));
  return value.is_null() ? "" : value.get<std::string>();
}

std::vector<std::string> texts_in(const Json& object, const std::string& key) {
  const Json& value = member(object, key);
  std::vector<std::string> texts;
  for (const Json& item : value) {  // Null iterates as nothing, and a string as itself.
    if (!item.is_string() || value.is_object())
      fail("expected '{}' to list strings, found {}", key, brief(value));
    texts.push_back(item.get<std::string>());
  }
  return texts;
}

int64_t count_in(const Json& object, const std::string& key, int64_t if_absent) {
  const Json& value = member(object, key);
  if (value.is_null()) return if_absent;
  if (!value.is_number_integer() || value.get<int64_t>() < 0) {
    fail("expected '{}' to be a whole number from 0 up, found {}", key, brief(value));
  }
  return value.get<int64_t>();
}

bool flag_in(const Json& object, const std::string& key) {
  const Json& value = member(object, key);
  if (!value.is_null() && !value.is_boolean())
    fail("expected '{}' to be true or false, found {}", key, brief(value));
  return value == true;
}

void expect_known_keys(const Json& object, std::initializer_list<std::string_view> keys,
                       std::string_view where) {
  if (!object.is_object()) return;
  for (const auto& item : object.items()) {
    const Json& value = item.value();
    if (std::ranges::count(keys, item.key()) > 0 || value.empty() || value == false || value == "") continue;
    fail(
        "expected only keys that nybble knows in {}, found {}: {}. If that does not change what the weights "
        "mean, remove it",
        where, brief(item.key()), brief(value));
  }
}

std::string brief(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= 300 ? text : text.substr(0, 300) + "...";
}

}  // namespace nybble
