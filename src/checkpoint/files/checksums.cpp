#include "checkpoint/files/checksums.h"

#include <openssl/evp.h>

#include <algorithm>

#include "checkpoint/files/interrupts.h"
#include "support/fail.h"

namespace nybble {
namespace {

std::string sha256_of(const fs::path& path) {
  constexpr size_t kChunk = 32 << 20;
  const MappedFile file(path);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  bool good = context && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1;
  for (size_t at = 0; good && at < file.bytes().size(); at += kChunk) {
    const std::string_view chunk = file.bytes().substr(at, kChunk);
    good = EVP_DigestUpdate(context.get(), chunk.data(), chunk.size()) == 1;
    file.release_pages();
    throw_if_interrupted();
  }
  std::array<unsigned char, 32> digest{};
  if (!good || EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) != 1)
    fail("{}: OpenSSL gave no SHA-256", path.string());
  return formatted("{:02x}", fmt::join(digest, ""));
}

/// Calls work(i) on OpenMP's threads, which no exception may leave. Returns the errors.
template <class Work>
std::vector<std::string> errors_of(size_t count, Work work) {
  std::vector<std::string> errors(count);
#pragma omp parallel for schedule(dynamic) if (count > 1)
  for (size_t i = 0; i < count; ++i) {
    try {
      work(i);
    } catch (const std::exception& error) {
      errors[i] = error.what();
    }
  }
  std::erase(errors, "");
  return errors;
}

}  // namespace

std::vector<Checksum> parse_checksums(const Json& files, const fs::path& folder) {
  std::vector<Checksum> sums;
  for (const auto& item : files.items()) {
    const fs::path name = item.key();
    if (!stays_inside(name)) {
      fail("expected checksums of files in its own folder, found one of '{}'", item.key());
    }
    std::string sum = text_in(item.value(), "sha256");
    std::ranges::transform(sum, sum.begin(), [](unsigned char c) { return std::tolower(c); });
    const int64_t bytes = count_in(item.value(), "bytes", -1);
    if (sum.size() != 64 || bytes < 0)
      fail("expected 'bytes' and 'sha256' for {}, found {}", item.key(), brief(item.value()));
    sums.push_back({folder / name.lexically_normal(), static_cast<uint64_t>(bytes), sum});
  }
  return sums;
}

Json checksums_of(const std::vector<fs::path>& files) {
  std::vector<std::string> sums(files.size());
  const auto errors = errors_of(files.size(), [&](size_t i) { sums[i] = sha256_of(files[i]); });
  if (!errors.empty()) throw Error(errors[0]);
  Json json = Json::object();
  for (size_t i = 0; i < files.size(); ++i)
    json[files[i].filename()] = {{"bytes", fs::file_size(files[i])}, {"sha256", sums[i]}};
  return json;
}

void check_size(const Checksum& promised) {
  const size_t found = MappedFile(promised.file).bytes().size();
  if (found != promised.bytes) {
    fail("{}: expected the manifest's {} bytes, found {}", promised.file.string(), promised.bytes, found);
  }
}

std::vector<std::string> failed_checksums(const std::vector<Checksum>& promised) {
  return errors_of(promised.size(), [&](size_t i) {
    check_size(promised[i]);
    if (const std::string found = sha256_of(promised[i].file); found != promised[i].sha256) {
      fail("{}: expected the manifest's SHA-256 {}, found {}", promised[i].file.string(), promised[i].sha256,
           found);
    }
  });
}

}  // namespace nybble
