// Output appears whole or not at all, and replaces only what it was asked to.
#include <sys/resource.h>

#include <csignal>

#include "folders.h"

namespace nybble::test {
namespace {

class Output : public Checkpoints {
 protected:
  void write(const fs::path& to, Format format, const RewriteOptions& options = {}) const {
    quantize_checkpoint(Checkpoint(at("in")), to, format, {}, options);
  }
  Format format_at(const char* name) const { return Checkpoint(at(name)).layers.at(0).shape.format; }
  std::ptrdiff_t entries() const { return std::distance(fs::directory_iterator(at("")), {}); }
};

TEST_F(Output, AnExistingCheckpointIsReplacedOnlyOnRequest) {
  small_model();
  write(at("out"), Format::fp8);
  write_file(at("out/stale.txt"), "");
  EXPECT_TRUE(refuses("--overwrite", [&] { write(at("out"), Format::mxfp4); }));
  EXPECT_EQ(format_at("out"), Format::fp8);
  write(at("out"), Format::mxfp4, {.overwrite = true});
  EXPECT_EQ(format_at("out"), Format::mxfp4);
  EXPECT_FALSE(fs::exists(at("out/stale.txt")));
  EXPECT_EQ(entries(), 2);

  fs::create_directory(at("letters"));
  write_file(at("letters/dear.txt"), "");
  EXPECT_TRUE(
      refuses("found no safetensors file", [&] { write(at("letters"), Format::fp8, {.overwrite = true}); }));
}

TEST_F(Output, TheSourceIsNeverReplaced) {
  small_model();
  fs::create_directory_symlink(at("in"), at("link"));
  fs::create_directory(at("blobs"));
  fs::rename(at("in/model.safetensors"), at("blobs/0.safetensors"));
  fs::create_symlink("../blobs/0.safetensors", at("in/model.safetensors"));
  for (const char* destination : {"in", "in/", "in/../in/.", "link", "", "blobs"}) {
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
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small{20000, limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const auto result =
      refuses("model.safetensors: cannot write", [&] { write(at("out"), Format::fp8, {.overwrite = true}); });
  setrlimit(RLIMIT_FSIZE, &limit);
  EXPECT_TRUE(result);
  EXPECT_EQ(format_at("out"), Format::mxfp4);
  EXPECT_EQ(entries(), 2);
}

TEST_F(Output, AKillLeavesNoOutputAndTheNextRunTidiesUp) {
  small_model();
  const Progress kill = [](std::string_view, size_t, size_t) { std::raise(SIGKILL); };
  EXPECT_EXIT(write(at("out"), Format::fp8, {.progress = kill}), testing::KilledBySignal(SIGKILL), "");
  EXPECT_FALSE(fs::exists(at("out")));
  EXPECT_EQ(entries(), 2);

  const StagedFolder running(at("out"), false);
  write_file(running.path() / "half", "");
  write(at("out"), Format::fp8);
  EXPECT_TRUE(fs::exists(running.path() / "half"));
  EXPECT_EQ(entries(), 3);
}

}  // namespace
}  // namespace nybble::test
