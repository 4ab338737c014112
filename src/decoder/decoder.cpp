#include "nybble/decoder.h"

#include "decoder/chain.h"
#include "ops/backends.h"

namespace nybble {
namespace {

void run_chain(const DecoderArgs& args, Arena arena) {
  Chain chain(args, arena);
  while (const std::optional<PendingAttention> pending = chain.advance())
    chain.resume(arena.is_live() ? args.attend(*pending) : pending->queries);
}

}  // namespace

size_t workspace_bytes(const DecoderArgs& args) {
  return Arena::measure([&](Arena arena) { run_chain(args, arena); });
}

void run_decoder(const DecoderArgs& args, std::span<std::byte> workspace) {
  const auto run = [&] { Arena::run(workspace, [&](Arena arena) { run_chain(args, arena); }); };
  // The caller's attention needs the threads for itself.
  args.attend ? run() : backend_of(args.device).run_step(run);
}

}  // namespace nybble
