#include "checkpoint/write/card.h"

#include <openssl/sha.h>

#include <algorithm>
#include <sstream>

#include "support/text.h"

namespace nybble {
namespace {

constexpr std::string_view kSeal =
    "<!-- Written by nybble, which replaces this card unless it has been edited: ";

std::string seal_of(std::string_view card) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(card.data()), card.size(), digest.data());
  return formatted("{}{:02x} -->\n", kSeal, fmt::join(digest.begin(), digest.begin() + 8, ""));
}

/// The hub's cache keeps org/model in models--org--model/snapshots. Empty for any other path.
std::string hub_name_in(const fs::path& path) {
  constexpr std::string_view kPrefix = "models--";
  for (fs::path folder = fs::absolute(path); folder.has_relative_path(); folder = folder.parent_path()) {
    std::string name = folder.parent_path().filename();
    if (folder.filename() != "snapshots" || !name.starts_with(kPrefix)) continue;
    name.erase(0, kPrefix.size());
    if (const size_t at = name.find("--"); at != std::string::npos) name.replace(at, 2, "/");
    return name;
  }
  return "";
}

/// The top-level entries of a card's YAML header, each as its own text.
std::vector<std::pair<std::string, std::string>> metadata_in(const fs::path& card) {
  if (!fs::is_regular_file(card)) return {};
  std::string text(MappedFile(card).bytes());
  std::erase(text, '\r');
  std::istringstream lines(text.substr(std::min(text.find_first_not_of("\xEF\xBB\xBF \n"), text.size())));
  std::vector<std::pair<std::string, std::string>> entries;
  std::string line;
  if (!std::getline(lines, line) || !line.starts_with("---")) return {};
  while (std::getline(lines, line)) {
    if (line.starts_with("---")) return entries;
    if (line.find_first_not_of(" \t-#") == 0) entries.emplace_back(line.substr(0, line.find(':')), "");
    if (!entries.empty()) entries.back().second += line + '\n';
  }
  return {};
}

std::string header_for(const fs::path& source_card, const std::string& hub_name, bool is_packed) {
  std::string header, base = hub_name.empty() ? "" : formatted("base_model: {}\n", Json(hub_name).dump());
  for (const auto& [key, text] : metadata_in(source_card)) {
    if (key == "base_model" && base.empty() && is_untouched_card(source_card)) base = text;
    const bool is_only_the_sources =
        matches_any({"base_model*", "model-index", "new_version", "quantized_by"}, key);
    // Trainers list their data sets by path.
    const bool has_path = key == "datasets" && matches("*[ \"'[][/.~]*", text);
    if (!is_only_the_sources && !has_path) header += text;
  }
  header += base + (!base.empty() && is_packed ? "base_model_relation: quantized\n" : "");
  return header.empty() ? "" : formatted("---\n{}---\n\n", header);
}

/// Names from files and from the user stand in indented blocks, where Markdown and HTML stay text.
std::string section(std::string_view title, const std::vector<std::string>& lines) {
  std::string text = formatted("## {}\n\n", title);
  for (const std::string& line : lines) text += formatted("    {}\n", printable(line));
  return lines.empty() ? "" : text + '\n';
}

std::vector<std::string> schemes_of(const Checkpoint& written) {
  std::map<std::string, int64_t> counts;
  for (const Layer& layer : written.layers) {
    const bool is_weight_only = layer.activations == Activations::automatic;
    counts[formatted("{} weights, {} activations{}", name(layer.shape.format),
                     is_weight_only ? "16-bit" : name(layer.activations),
                     layer.has_extras() ? ", with transforms or corrections" : "")] += layer.matrices();
  }
  std::vector<std::string> lines;
  for (const auto& [scheme, count] : counts) lines.push_back(formatted("{}: {} layers", scheme, count));
  return lines;
}

std::vector<std::string> plain_matrices_of(const Checkpoint& written) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : written.plain) {
    if (tensor.shape.size() >= 2 && tensor.float_type() && !name.ends_with("bias"))
      names.push_back(name.ends_with(".weight") ? parent_of(name) : name);
  }
  return counted_by_pattern(names);
}

}  // namespace

std::string public_name(const fs::path& path) {
  const std::string on_hub = hub_name_in(path);
  const fs::path whole = fs::absolute(path).lexically_normal();
  return !on_hub.empty() ? on_hub : (whole.has_filename() ? whole : whole.parent_path()).filename().string();
}

std::string model_card(const Checkpoint& written, const RewriteSummary& summary,
                       const Provenance& provenance) {
  const auto& [source, known_name, command, measurements] = provenance;
  const bool is_packed = !written.layers.empty();
  const std::string hub_name = !known_name.empty() || source.empty() ? known_name : hub_name_in(source);
  const std::string base = !hub_name.empty() || source.empty() ? hub_name : public_name(source);

  std::string card = header_for(source.empty() ? source : source / kCard, hub_name, is_packed);
  card += is_packed
              ? formatted(
                    "# A quantised model\n\nnybble {} wrote it in the dialect `{}`, with {:.1f}% of its {} "
                    "parameters packed.",
                    NYBBLE_VERSION, written.dialect, summary.percent_packed(), summary.all_weights)
              : formatted("# A model with plain weights\n\nnybble {} expanded them from quantised ones.",
                          NYBBLE_VERSION);
  card += " The base model's licence applies.\n\n";
  if (!base.empty()) card += section("Base model", {base});
  if (!command.empty()) card += section("Command", {command});
  card += section("Scheme", schemes_of(written));
  if (is_packed) card += section("Left plain", plain_matrices_of(written));
  card += section("Engines", lines_on(summary.engines));
  card += section("Accuracy", measurements);
  return card + seal_of(card);
}

bool has_room_for_card(const fs::path& folder) {
  return !is_present(folder / kCard) || is_untouched_card(folder / kCard);
}

bool is_untouched_card(const fs::path& file) {
  if (!fs::is_regular_file(file)) return false;
  const MappedFile card(file);
  const size_t at = card.bytes().rfind(kSeal);
  return at != std::string_view::npos && card.bytes().substr(at) == seal_of(card.bytes().substr(0, at));
}

}  // namespace nybble
