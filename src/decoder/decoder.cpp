#include "nybble/decoder.h"

#include "decoder/chain.h"
#include "ops/backends.h"

namespace nybble {
namespace {

void run_chain(const DecoderArgs& args, Arena arena) {
  Chain chain(args, arena);
  if (args.x.rows == 0) return;
  for (size_t i = 0; i < args.blocks.size(); ++i) {
    const Matrix result = chain.begin_block(i);
    chain.end_block(i, args.prompt.attend && arena.is_live() ? args.prompt.attend(i) : result);
  }
  chain.finish();
}

}  // namespace

size_t workspace_bytes(const DecoderArgs& args) {
  return Arena::measure([&](Arena arena) { run_chain(args, arena); });
}

void run_decoder(const DecoderArgs& args, std::span<std::byte> workspace) {
  const auto run = [&] { Arena::run(workspace, [&](Arena arena) { run_chain(args, arena); }); };
  // The caller's attention for a prompt needs the threads for itself.
  args.prompt.attend ? run() : backend_of(args.device).run_step(run);
}

}  // namespace nybble
