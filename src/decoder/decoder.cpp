#include "nybble/decoder.h"

#include "decoder/chain.h"
#include "ops/backends.h"

namespace nybble {

size_t workspace_bytes(const DecoderArgs& args) {
  return Arena::measure([&](Arena arena) { Chain(args, arena).run(); });
}

void run_decoder(const DecoderArgs& args, std::span<std::byte> workspace) {
  const auto run = [&] { Arena::run(workspace, [&](Arena arena) { Chain(args, arena).run(); }); };
  // The caller's attention and its collectives need the threads for themselves.
  args.attend || args.all_reduce ? run() : backend_of(args.device).run_step(run);
}

}  // namespace nybble
