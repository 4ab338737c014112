// JSON from files that anyone may have written.
#pragma once

#include <nlohmann/json.hpp>

#include "checkpoint/files/files.h"

namespace nybble {

using Json = nlohmann::json;

/// Expects an object, nested at most 64 deep. Its errors name no file.
Json parse_json_object(std::string_view text, bool refuse_repeated_keys = false);

/// Files as Python reads and writes them: NaN and Infinity survive a round trip.
Json read_json_object(const fs::path& path);
void write_json(const fs::path& path, const Json& value);

/// Null if there is no such member, or `object` is no object.
const Json& member(const Json& object, const std::string& key);

/// An absent or null member reads as empty. One of another type is an error.
const Json& object_in(const Json& object, const std::string& key);
std::string text_in(const Json& object, const std::string& key);
std::vector<std::string> texts_in(const Json& object, const std::string& key);
int64_t count_in(const Json& object, const std::string& key, int64_t if_absent = 0);
bool flag_in(const Json& object, const std::string& key);

/// Throws for a key that is none of these, unless its value is null, false or empty. Such a key could be one
/// that changes the result.
void expect_known_keys(const Json& object, std::initializer_list<std::string_view> keys,
                       std::string_view where);

/// Short enough for a message.
std::string brief(const Json& value);

}  // namespace nybble
