#include "checkpoint/read/companions.h"

#include <algorithm>
#include <sstream>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/models/names.h"

namespace nybble {
namespace {

const std::map<CompanionKind, std::vector<std::string>>& known_companions() {
  static const std::map<CompanionKind, std::vector<std::string>> kKnown{
      {CompanionKind::generation, {"generation_config.json"}},
      {CompanionKind::tokenizer,
       {"tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "special_tokens.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/*.jinja",
        "tokenizer.model",
        "tokenizer.model.v[0-9]",
        "tekken.json",
        "tiktoken.model",
        "*.tiktoken",
        "vocab.json",
        "vocab.txt",
        "merges.txt",
        "spiece.model",
        "sentencepiece.model",
        "sentencepiece.bpe.model",
        "spm.model",
        "spm_char.model",
        "source.spm",
        "target.spm",
        "bpe.codes",
        "byte_maps.json",
        "dict.txt",
        "emoji.json",
        "entity_vocab.json",
        "normalizer.json",
        "prophetnet.tokenizer",
        "target_vocab.json",
        "vocab-src.json",
        "vocab-tgt.json",
        "word_pronunciation.json",
        "word_shape.json"}},
      {CompanionKind::processor,
       {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
        "audio_tokenizer_config.json"}},
      {CompanionKind::other,
       {"LICEN[CS]E", "LICEN[CS]E.md", "LICEN[CS]E.txt", "LICEN[CS]E-*", "NOTICE", "NOTICE.md", "NOTICE.txt",
        "USE_POLICY.md", "USAGE_POLICY", "modules.json", "sentence_bert_config.json",
        "config_sentence_transformers.json", "adapter_config.json", "adapter_model.safetensors", "codec.pth",
        "streammind_gate.safetensors"}}};
  return kKnown;
}

/// Models that speak keep a second, small model in one of these.
constexpr const char* kSideModels[] = {"audio_tokenizer", "speech_tokenizer", "codec"};

class CompanionFinder {
 public:
  explicit CompanionFinder(const Contents& checkpoint)
      : checkpoint_(checkpoint), folder_(checkpoint.folder) {}

  std::set<fs::path> find() {
    add_known("");
    add_known("additional_chat_templates");
    for (const char* name : kSideModels) add_side_model(name);
    if (files_.contains("modules.json")) {  // Sentence Transformers' list of modules.
      for (const Json& module : Json::parse(MappedFile(folder_ / "modules.json").bytes(), nullptr, false))
        add_side_model(text_in(module, "path"));
    }
    for (const Checksum& sum : checkpoint_.checksums) add(sum.file.lexically_relative(folder_));
    add_code(checkpoint_.config);
    for (const char* name : {"tokenizer_config.json", "preprocessor_config.json", "processor_config.json",
                             "video_preprocessor_config.json"}) {
      if (files_.contains(name)) add_code(read_json_object(folder_ / name));
    }
    // Transformers applies an adapter that lies beside the weights, so it comes along whole.
    if (checkpoint_.shards.contains("adapter_model.safetensors"))
      fail("{}: expected a model, found only an adapter: merge it into its base model first",
           folder_.string());
    if (files_.contains("adapter_config.json") && !files_.contains("adapter_model.safetensors"))
      fail("{}: expected adapter_model.safetensors beside adapter_config.json, found none", folder_.string());
    return files_;
  }

  bool is_rewritten(const fs::path& name) const {
    const char* manifest =
        checkpoint_.dialect == "plain" ? nullptr : find_dialect(checkpoint_.dialect).manifest;
    return name == "config.json" || name == checkpoint_.index || checkpoint_.shards.contains(name) ||
           (manifest != nullptr && name == manifest);
  }

 private:
  /// Returns whether it is new.
  bool add(const fs::path& name) {
    const fs::path file = folder_ / name;
    if (!stays_inside(name) || is_rewritten(name) || !is_present(file) || fs::is_directory(file))
      return false;
    const MappedFile contents(file);
    naming(file.string(), [&] { refuse_lfs_pointer(contents.bytes()); });
    return files_.insert(name.lexically_normal()).second;
  }

  void add_known(const fs::path& folder) {
    if (!fs::is_directory(folder_ / folder)) return;
    for (const auto& entry : fs::directory_iterator(folder_ / folder)) {
      const fs::path name = entry.path().filename();
      if (companion_kind(name) || companion_kind(folder / name)) add(folder / name);
    }
  }

  void add_side_model(const fs::path& folder) {
    if (!stays_inside(folder) || folder == ".") return;
    add_known(folder);
    for (const char* name : {"config.json", "model.safetensors"}) add(folder / name);
  }

  /// An auto_map has "module.Class", or a list of those. With "repository--" in front, the code is elsewhere.
  void add_code(const Json& config) {
    for (const Json& entry : member(config, "auto_map")) {
      for (const Json& reference : entry) {
        const std::string text = reference.is_string() ? reference.get<std::string>() : "";
        if (text.find("--") == std::string::npos) add_module("", text.substr(0, text.rfind('.')));
      }
    }
  }

  /// With all that it imports from beside it.
  // NOLINTNEXTLINE(misc-no-recursion): each file is visited once.
  void add_module(fs::path package, std::string dotted) {
    for (; dotted.starts_with("."); dotted.erase(0, 1)) package = package.parent_path();
    std::ranges::replace(dotted, '.', '/');
    for (const fs::path& file : {package / (dotted + ".py"), package / dotted / "__init__.py"}) {
      if (dotted.empty() || !add(file)) continue;
      std::istringstream lines{std::string(MappedFile(folder_ / file).bytes())};
      for (std::string line, keyword, module, word; std::getline(lines, line);) {
        std::ranges::replace_if(line, [](char c) { return c == ',' || c == '(' || c == ')'; }, ' ');
        std::istringstream words(line);
        if (!(words >> keyword >> module) || keyword != "from" || !module.starts_with(".")) continue;
        add_module(file.parent_path(), module.substr(1));
        while (words >> word)
          add_module(file.parent_path(), module.substr(1) + (module.ends_with(".") ? "" : ".") + word);
      }
    }
  }

  const Contents& checkpoint_;
  const fs::path& folder_;
  std::set<fs::path> files_;
};

}  // namespace

std::optional<CompanionKind> companion_kind(const fs::path& name) {
  for (const auto& [kind, patterns] : known_companions()) {
    const auto names_it = [&](const fs::path& pattern) {
      return pattern.parent_path() == name.parent_path() && matches(pattern, name);
    };
    if (std::ranges::any_of(patterns, names_it)) return kind;
  }
  return {};
}

std::vector<std::string> companion_patterns() {
  std::vector<std::string> all;
  for (const auto& [kind, patterns] : known_companions())
    all.insert(all.end(), patterns.begin(), patterns.end());
  return all;
}

Companions companions_of(const Contents& checkpoint) {
  if (!fs::is_directory(checkpoint.path)) return {};
  CompanionFinder finder(checkpoint);
  Companions companions{finder.find()};
  std::set<fs::path> folders{""};
  for (fs::path name : companions.files) {
    while (!(name = name.parent_path()).empty()) folders.insert(name);
  }
  for (const fs::path& folder : folders) {
    for (const auto& entry : fs::directory_iterator(checkpoint.folder / folder)) {
      const fs::path name = folder / entry.path().filename();
      if (name.filename().native().starts_with(".") || finder.is_rewritten(name) ||
          companions.files.contains(name) || folders.contains(name))
        continue;
      companions.left_out.push_back(name.string() + (entry.is_directory() ? "/" : ""));
    }
  }
  std::ranges::sort(companions.left_out);
  return companions;
}

}  // namespace nybble
