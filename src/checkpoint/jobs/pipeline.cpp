#include "checkpoint/jobs/pipeline.h"

#include <algorithm>

#include "checkpoint/files/scratch.h"
#include "checkpoint/write/card.h"
#include "checkpoint/write/destination.h"
#include "checkpoint/write/output.h"

namespace nybble {
namespace {

/// The index has an entry [library, class] for each, and nulls for those that are absent.
std::set<std::string> components_of(const fs::path& pipeline) {
  std::set<std::string> names;
  const Json index = read_json_object(pipeline / kPipelineIndex);
  for (const auto& item : index.items()) {
    const Json& entry = item.value();
    if (!entry.is_array() || entry.size() != 2 || !entry[1].is_string()) continue;
    if (!stays_inside(item.key()) || item.key().find_first_of("./") != std::string::npos ||
        !fs::is_directory(pipeline / item.key()))
      fail("{}: expected a folder for its component {}, found none", pipeline.string(), brief(item.key()));
    names.insert(item.key());
  }
  return names;
}

bool is_denoiser(const std::string& component) {
  return matches_any({"transformer", "transformer_[0-9]", "unet"}, component);
}

/// Its config, weights and companions, relative to its folder.
std::set<fs::path> files_of(const fs::path& component) {
  std::set<fs::path> files = weight_files_in(component);
  for (const auto& entry : fs::directory_iterator(component)) {
    const fs::path name = entry.path().filename();
    if (!entry.is_directory() && (name.native().ends_with("config.json") || companion_kind(name)))
      files.insert(name);
  }
  return files;
}

/// Of the pipeline in `folder`, those files that a new one replaces.
std::vector<fs::path> old_files(const fs::path& folder, const std::vector<fs::path>& incoming,
                                bool overwrite) {
  if (!is_pipeline(folder) || !overwrite) return files_to_replace(folder, incoming, overwrite);
  std::set<fs::path> files;
  for (const fs::path& name : incoming) {
    if (is_present(folder / name)) files.insert(name);
    const fs::path component = *name.begin();
    if (component == name || !fs::is_directory(folder / component)) continue;
    for (const fs::path& old : files_to_replace(folder / component, {}, true)) files.insert(component / old);
  }
  return {files.begin(), files.end()};
}

}  // namespace

bool is_pipeline(const fs::path& path) {
  return is_present(path / kPipelineIndex) && weight_files_in(path).empty();
}

std::vector<std::string> rewrite_pipeline(
    const fs::path& source, const fs::path& destination, bool overwrite,
    const std::function<void(const fs::path& from, const fs::path& to)>& rewrite) {
  const std::set<std::string> components = components_of(source);
  if (std::ranges::none_of(components, is_denoiser))
    fail("{}: expected a transformer or a unet, found {}", source.string(),
         some_of({components.begin(), components.end()}));
  const auto is_destination = [&](const fs::path& folder) {
    return resolved(folder) == resolved(destination);
  };
  if (is_destination(source) ||
      std::ranges::any_of(components, [&](const std::string& name) { return is_destination(source / name); }))
    fail("{}: expected a folder to write to that does not hold the source, {}", destination.string(),
         source.string());

  std::vector<fs::path> copies;
  std::vector<std::string> left_out;
  for (const auto& entry : fs::directory_iterator(source)) {
    const fs::path name = entry.path().filename();
    if (name.native().starts_with(".") || is_denoiser(name)) continue;
    if (!components.contains(name)) {
      name == kPipelineIndex || companion_kind(name) ? copies.push_back(name) : left_out.push_back(name);
      continue;
    }
    const std::set<fs::path> files = files_of(entry);
    if (files.contains("config.json") && weight_files_in(entry).empty())
      fail(
          "{}: expected safetensors under their usual names, found none (variants and pickled weights are "
          "not read)",
          entry.path().string());
    for (const auto& inner : fs::directory_iterator(entry)) {
      const fs::path file = inner.path().filename();
      files.contains(file) ? copies.push_back(name / file) : left_out.push_back(name / file);
    }
  }
  for (const fs::path& name : copies)
    naming((source / name).string(), [&] { refuse_lfs_pointer(MappedFile(source / name).bytes()); });
  settle(destination);
  old_files(destination, copies, overwrite);

  const ScratchFolder scratch(destination);
  for (const std::string& name : components) {
    if (!is_denoiser(name)) continue;
    rewrite(source / name, scratch.files() / name);
    // The first one's card serves the pipeline.
    const fs::path card = scratch.files() / name / kCard;
    if (has_room_for_card(destination) && !is_present(scratch.files() / kCard))
      fs::rename(card, scratch.files() / kCard);
    fs::remove(card);
  }
  for (const fs::path& name : copies) copy_companion(source / name, scratch.files() / name);
  scratch.commit(
      [&](const std::vector<fs::path>& incoming) { return old_files(destination, incoming, overwrite); },
      kPipelineIndex);
  std::ranges::sort(left_out);
  return left_out;
}

}  // namespace nybble
