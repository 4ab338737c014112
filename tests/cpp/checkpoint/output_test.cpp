// A checkpoint is replaced whole or not at all, and nothing else is touched or copied.
#include <sys/resource.h>

#include <csignal>
#include <future>

#include <sys/stat.h>
#include <sys/wait.h>
#include "checkpoint/files/scratch.h"
#include "cli/cli.h"
#include "folders.h"

namespace {

/// What happens in place of the rename that `renames_left` counts down to.
std::atomic<int> renames_left = -1;
std::function<int()> instead_of_rename;

}  // namespace

// The linker sends the library's calls of rename() here.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)
extern "C" int __real_rename(const char* from, const char* to);
extern "C" int __wrap_rename(const char* from, const char* to) {
  const bool is_due = renames_left == 0;
  if (renames_left >= 0) --renames_left;
  if (is_due && instead_of_rename() != 0) return -1;
  return __real_rename(from, to);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)

namespace nybble::test {
namespace {

using Snapshot = std::map<std::string, std::string>;

class Output : public Checkpoints {
 protected:
  RewriteSummary write(const fs::path& to, Format format, const RewriteOptions& options = {}) const {
    return quantize_checkpoint(Checkpoint(at("in")), to, format, {}, options);
  }
  std::ptrdiff_t entries() const { return std::distance(fs::directory_iterator(at("")), {}); }

  void put(const std::string& name, const std::string& text = "mine") const {
    fs::create_directories(at(name).parent_path());
    fs::remove(at(name));
    write_file(at(name), text);
  }

  Snapshot snapshot(const char* name) const {
    Snapshot files;
    for (const auto& entry : fs::recursive_directory_iterator(at(name))) {
      if (entry.is_regular_file())
        files[entry.path().lexically_relative(at(name))] = MappedFile(entry).bytes();
    }
    return files;
  }

  /// Returns the files of "out" as they are then, and as replace() leaves them.
  std::pair<Snapshot, Snapshot> old_and_new() const {
    const Dense ones = Dense(DType::f32, 4, 32).fill(1);
    save("in", {stored("a.weight", ones), stored("b.weight", ones)});
    put("in/tokenizer.json", "old"), put("in/chat_template.jinja");
    write(at("old"), Format::fp8, {.dialect = "modelopt", .shard_bytes = 1});
    put("old/notes.txt"), put("old/.git/HEAD");
    put("in/tokenizer.json", "new"), fs::remove(at("in/chat_template.jinja"));
    reset(), replace();
    const Snapshot after = snapshot("out");
    reset();
    return {snapshot("out"), after};
  }

  void reset() const {
    fs::remove_all(at("out")), fs::copy(at("old"), at("out"), fs::copy_options::recursive);
  }
  void replace() const { write(at("out"), Format::mxfp4, {.overwrite = true}); }

  /// Runs `work` in a child that sends itself the signal at that rename. Returns whether it came so far.
  static bool signalled_at(int step, int number, const std::function<void()>& work) {
    const pid_t child = fork();
    if (child == 0) {
      std::signal(number, SIG_DFL);
      renames_left = step, instead_of_rename = [number] { return std::raise(number); };
      work();
      _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_TRUE(status == 0 || WTERMSIG(status) == number) << status;
    return status != 0;
  }
};

TEST_F(Output, OnlyTheCheckpointIsReplacedAndOnlyOnRequest) {
  const auto [before, after] = old_and_new();
  EXPECT_TRUE(refuses("--overwrite", [&] { write(at("out"), Format::mxfp4); }));
  EXPECT_EQ(snapshot("out"), before);
  std::vector<std::string> names;
  for (const auto& [name, contents] : after) names.push_back(name);
  EXPECT_EQ(names, (std::vector<std::string>{".git/HEAD", "README.md", "config.json", "model.safetensors",
                                             "notes.txt", "tokenizer.json"}));
  EXPECT_EQ(after.at("tokenizer.json"), "new");
}

TEST_F(Output, EveryShardOfTheOldIndexGoesAndNoOtherFile) {
  small_model();
  put("out/model.safetensors.index.json",
      R"({"weight_map": {"a": "part.safetensors", "b": "notes.txt", "c": "../x.safetensors"}})");
  for (const char* name : {"out/part.safetensors", "out/lora.safetensors", "out/notes.txt",
                           "out/tokenizer.json", "x.safetensors"})
    put(name);
  write(at("out"), Format::fp8, {.overwrite = true});
  EXPECT_FALSE(fs::exists(at("out/part.safetensors")));
  for (const char* name : {"out/lora.safetensors", "out/notes.txt", "out/tokenizer.json", "x.safetensors"})
    EXPECT_TRUE(fs::exists(at(name))) << name;
}

TEST_F(Output, AFileOfNoCheckpointIsNeverReplaced) {
  small_model();
  put("app/config.json", R"({"port": 80})");
  EXPECT_TRUE(refuses("belongs to none", [&] { write(at("app"), Format::fp8, {.overwrite = true}); }));
  EXPECT_EQ(snapshot("app"), (Snapshot{{"config.json", R"({"port": 80})"}}));
}

TEST_F(Output, TheFolderItselfAndPrivateModesStay) {
  small_model();
  write(at("out"), Format::fp8);
  const fs::perms mine = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(at("out"), fs::perms::owner_all), fs::permissions(at("out/model.safetensors"), mine);
  struct stat before{}, after{};
  stat(at("out").c_str(), &before);
  write(at("out"), Format::mxfp4, {.overwrite = true});
  stat(at("out").c_str(), &after);
  EXPECT_EQ(std::pair(before.st_ino, before.st_mode), std::pair(after.st_ino, after.st_mode));
  EXPECT_EQ(fs::status(at("out/model.safetensors")).permissions(), mine);
}

TEST_F(Output, TheSourceIsNeverReplaced) {
  small_model();
  fs::create_directory_symlink(at("in"), at("link"));
  fs::create_directory(at("blobs"));
  fs::rename(at("in/model.safetensors"), at("blobs/0.safetensors"));
  fs::create_symlink("../blobs/0.safetensors", at("in/model.safetensors"));
  for (const char* destination : {"in", "in/", "in/../in/.", "link", "blobs"}) {
    EXPECT_TRUE(refuses("does not hold the source", [&] {
      write(at(destination), Format::fp8, {.overwrite = true});
    })) << destination;
  }
  for (int i = 0; i < 2; ++i) write(at("in/fp8"), Format::fp8, {.overwrite = true});
  EXPECT_FALSE(fs::exists(at("in/fp8/fp8")));
}

TEST_F(Output, AFailedWriteKeepsTheOldCheckpoint) {
  save("in", {stored("fc.weight", Dense(DType::f32, 256, 256).fill(1))});
  write(at("out"), Format::mxfp4);
  const Snapshot before = snapshot("out");
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small{20000, limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const auto result =
      refuses("model.safetensors: cannot write", [&] { write(at("out"), Format::fp8, {.overwrite = true}); });
  setrlimit(RLIMIT_FSIZE, &limit);
  EXPECT_TRUE(result);
  EXPECT_EQ(snapshot("out"), before);
}

TEST_F(Output, AFailureOfAnyMoveLeavesTheOldCheckpoint) {
  const auto [before, after] = old_and_new();
  instead_of_rename = [] { return errno = EIO; };
  int step = 0;
  for (;; ++step) {
    renames_left = step;
    if (!refuses("Input/output error", [&] { replace(); })) break;
    ASSERT_EQ(snapshot("out"), before) << step;
  }
  renames_left = -1;
  EXPECT_EQ(step, 14);  // To begin, eight files out, four in, and to end.
  EXPECT_EQ(snapshot("out"), after);
}

TEST_F(Output, AfterAKillAtAnyMoveTheNextReadRestoresTheOldCheckpoint) {
  const auto [before, after] = old_and_new();
  int step = 0;
  for (; signalled_at(step, SIGKILL, [&] { replace(); }); ++step, reset()) {
    Snapshot left = snapshot("out");
    std::erase_if(left, [](const auto& file) { return file.first.starts_with(".nybble"); });
    EXPECT_TRUE(left == before || left == after || !left.contains("config.json"))
        << "another program would load a mixture: " << step;

    // The restoring may be killed too, as often as it makes progress.
    while (signalled_at(1, SIGKILL, [&] { Checkpoint(at("out")); })) {
    }
    left = snapshot("out");
    std::erase_if(left, [](const auto& file) { return is_scratch(*fs::path(file.first).begin()); });
    ASSERT_EQ(left, before) << step;
    replace();
    ASSERT_EQ(snapshot("out"), after) << step;
  }
  EXPECT_EQ(step, 14);
}

TEST_F(Output, ACutOffWriteIsNotUndoneOverFilesThatCameLater) {
  old_and_new();
  ASSERT_TRUE(signalled_at(12, SIGKILL, [&] { replace(); }));
  put("out/model.safetensors", "saved by another program");
  EXPECT_TRUE(refuses("model.safetensors has been changed since", [&] { Checkpoint(at("out")); }));
  EXPECT_EQ(MappedFile(at("out/model.safetensors")).bytes(), "saved by another program");
}

TEST_F(Output, CtrlCAndSigtermLeaveOneWholeCheckpointAndNoScratch) {
  const auto [before, after] = old_and_new();
  for (const int number : {SIGINT, SIGTERM}) {
    for (int step = 0; signalled_at(step, number, [&] { replace(); }); ++step, reset())
      ASSERT_EQ(snapshot("out"), after) << step;
    reset();
    const Progress interrupt = [number](std::string_view, size_t, size_t) { std::raise(number); };
    for (const char* name : {"out", "fresh"}) {
      const auto work = [&] {
        refuses("", [&] { write(at(name), Format::fp8, {.overwrite = true, .progress = interrupt}); });
      };
      EXPECT_TRUE(signalled_at(-1, number, work));
    }
    EXPECT_EQ(snapshot("out"), before);
    EXPECT_EQ(entries(), 3);
  }
}

TEST_F(Output, TheNextWriteRemovesWhatAKillLeftButNotARunningWritersFiles) {
  small_model();
  ASSERT_TRUE(signalled_at(0, SIGKILL, [&] { write(at("out"), Format::fp8); }));
  EXPECT_FALSE(fs::exists(at("out")));
  EXPECT_EQ(entries(), 2);

  const ScratchFolder running(at("out"));
  write(at("out"), Format::fp8);
  EXPECT_TRUE(fs::exists(running.files()));
  EXPECT_EQ(entries(), 3);
}

TEST_F(Output, WritersToOneFolderTakeTurns) {
  const auto [before, after] = old_and_new();
  std::vector<std::future<void>> writers;
  for (int i = 0; i < 8; ++i) writers.push_back(std::async(std::launch::async, [&] { replace(); }));
  for (auto& writer : writers) writer.get();
  EXPECT_EQ(snapshot("out"), after);
}

TEST_F(Output, OnlyKnownCompanionsAreCopiedAndTheRestIsListed) {
  save("in", {stored("fc.weight", Dense(DType::f32, 4, 32).fill(1))},
       R"({"auto_map": {"AutoModel": "modeling_x.X", "AutoConfig": "other/repo--train.C"}})");
  put("in/modeling_x.py", "import train\nfrom .layers import A\nif True:\n    from . import rope, util\n");
  put("in/tokenizer_config.json",
      "\xEF\xBB\xBF"
      R"({"auto_map": {"AutoTokenizer": ["tok.T", null]}})");
  const std::set<std::string> belong{"layers.py",
                                     "rope.py",
                                     "tok.py",
                                     "LICENSE",
                                     "codec.pth",
                                     "additional_chat_templates/tools.jinja",
                                     "speech_tokenizer/model.safetensors"};
  for (const std::string& name : belong) put("in/" + name);
  for (const char* name : {"hf_token.txt", "train.py", "data.json", ".env", "wandb/tokenizer.json",
                           "checkpoint-5/config.json", "speech_tokenizer/log.txt"})
    put(std::string("in/") + name);

  EXPECT_EQ(write(at("out"), Format::fp8).files_left_out,
            (std::vector<std::string>{"checkpoint-5/", "data.json", "hf_token.txt",
                                      "speech_tokenizer/log.txt", "train.py", "wandb/"}));
  Snapshot files = snapshot("out");
  EXPECT_TRUE(files["tokenizer_config.json"].starts_with("{"));
  for (const char* name :
       {"README.md", "config.json", "model.safetensors", "modeling_x.py", "tokenizer_config.json"})
    EXPECT_EQ(files.erase(name), 1U);
  for (const std::string& name : belong) EXPECT_EQ(files.erase(name), 1U) << name;
  EXPECT_EQ(files, Snapshot());
}

TEST_F(Output, AnAdapterComesWholeAndAnLfsPointerNotAtAll) {
  small_model();
  put("in/adapter_config.json");
  EXPECT_TRUE(refuses("expected adapter_model.safetensors", [&] { write(at("out"), Format::fp8); }));
  put("in/adapter_model.safetensors", "version https://git-lfs.github.com/spec/v1");
  EXPECT_TRUE(refuses("adapter_model.safetensors: expected the file's contents, found a Git LFS pointer",
                      [&] { write(at("out"), Format::fp8); }));
  put("in/adapter_model.safetensors");
  write(at("out"), Format::fp8);
  EXPECT_TRUE(fs::exists(at("out/adapter_config.json")) && fs::exists(at("out/adapter_model.safetensors")));
}

TEST_F(Output, AReportReplacesNoFileOfEitherCheckpoint) {
  small_model();
  put("in/tokenizer.json"), put("rules.json", R"({"rules": [{}]})");
  fs::create_symlink(at("in/config.json"), at("link.json"));
  fs::create_hard_link(at("in/tokenizer.json"), at("twin.json"));
  const Snapshot before = snapshot("");
  const auto with_report = [&](const char* name) {
    return cli::run_program(
        {"quantize", at("in"), at("out"), "--policy", at("rules.json"), "--report", at(name)});
  };
  for (const char* name :
       {"in/config.json", "in/model.safetensors", "in/generation_config.json", "link.json", "twin.json",
        "rules.json", "out/config.json", "out/nybble.json", "out/../in/tokenizer.json"}) {
    EXPECT_EQ(with_report(name), 1) << name;
  }
  EXPECT_EQ(snapshot(""), before);
  EXPECT_EQ(with_report("out/report.json"), 0);
}

}  // namespace
}  // namespace nybble::test
