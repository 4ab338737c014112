#include "checkpoint/write/destination.h"

#include <algorithm>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/files/scratch.h"
#include "checkpoint/models/names.h"
#include "checkpoint/read/companions.h"
#include "checkpoint/write/card.h"

namespace nybble {
namespace {

bool is_manifest(const fs::path& name) {
  return std::ranges::any_of(dialects(),
                             [&](const Dialect* d) { return d->manifest != nullptr && name == d->manifest; });
}

/// A model's config alone counts, since Transformers often saves that first.
bool holds_checkpoint(const fs::path& folder) {
  if (!fs::is_directory(folder)) return false;
  const fs::path config = folder / "config.json";
  return !weight_files_in(folder).empty() || is_present(folder / "generation_config.json") ||
         (fs::is_regular_file(config) &&
          MappedFile(config).bytes().find(R"("model_type")") != std::string_view::npos);
}

bool is_in_use(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
    const fs::path name = entry.path().filename();
    return !is_scratch(name) && name != kCommitFolder && name != kProgressFolder && name != "lost+found";
  });
}

/// A template or a stop token of the old model would be taken for the new one's. A tokenizer or a processor
/// stays only if the new model brings none.
void add_outdated_companions(const fs::path& folder, const std::vector<fs::path>& incoming,
                             std::set<fs::path>& files) {
  std::set<std::optional<CompanionKind>> outdated{CompanionKind::generation};
  for (const fs::path& name : incoming) outdated.insert(companion_kind(name));
  outdated.erase(CompanionKind::other), outdated.erase(std::nullopt);
  for (const fs::path inner : {"", "additional_chat_templates"}) {
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(folder / inner, absent)) {
      const fs::path name = inner / entry.path().filename();
      if (!entry.is_directory() && (outdated.contains(companion_kind(name)) || is_manifest(name)))
        files.insert(name);
    }
  }
}

}  // namespace

std::vector<fs::path> files_to_replace(const fs::path& folder, const std::vector<fs::path>& incoming,
                                       bool overwrite) {
  if (!fs::exists(folder)) return {};
  if (!fs::is_directory(folder)) fail("{}: expected a folder to write to, found a file", folder.string());
  if (!overwrite && is_in_use(folder))
    fail(
        "{}: expected a new or empty folder to write to, found it in use; --overwrite replaces a checkpoint, "
        "and keeps all else",
        folder.string());
  const bool replaces = holds_checkpoint(folder);
  std::set<fs::path> files;
  if (replaces) files = weight_files_in(folder), add_outdated_companions(folder, incoming, files);
  for (const fs::path& name : incoming) {
    if (!is_present(folder / name)) continue;
    const bool is_ours = name == kCard ? is_untouched_card(folder / name) : replaces;
    if (!is_ours || fs::is_directory(fs::symlink_status(folder / name)))
      fail("{}: expected to replace only a checkpoint's files, found this, which belongs to none",
           (folder / name).string());
    files.insert(name);
  }
  return {files.begin(), files.end()};
}

void check_apart(const Contents& source, const fs::path& destination) {
  std::error_code absent;
  const auto lies_there = [&](const auto& shard) {
    return fs::equivalent(resolved(source.folder / shard.first).parent_path(), destination, absent);
  };
  if (fs::equivalent(source.folder, destination, absent) || std::ranges::any_of(source.shards, lies_there))
    fail("{}: expected a folder to write to that does not hold the source, {}", destination.string(),
         source.path.string());
}

void check_is_no_checkpoint_file(const fs::path& path, const fs::path& destination) {
  for (const fs::path& file :
       {resolved(fs::absolute(path).parent_path()) / path.filename(), resolved(path)}) {
    const fs::path name = file.filename(), folder = file.parent_path();
    const bool has_such_a_name = name == "config.json" || name == kCard || is_manifest(name) ||
                                 companion_kind(name) || name.extension() == ".py";
    const bool is_in_checkpoint =
        holds_checkpoint(folder) || (!destination.empty() && folder == resolved(destination));
    if ((has_such_a_name && is_in_checkpoint) ||
        ends_with_any(name.native(), {".safetensors", ".safetensors.index.json"}))
      fail("{}: expected a name for the output that no file of a checkpoint has", path.string());
  }
}

}  // namespace nybble
