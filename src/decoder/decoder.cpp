#include "nybble/decoder.h"

#include "decoder/chain.h"
#include "ops/backends.h"

namespace nybble {

bool attends_long_prompts(std::span<const Sublayer> sublayers, const Device& device) {
  return std::ranges::all_of(sublayers, [&](const Sublayer& sublayer) {
    const auto* attention = std::get_if<Attention>(&sublayer.operation);
    return attention == nullptr || backend_of(device).attends_in_tiles(*attention, device);
  });
}

size_t workspace_bytes(const DecoderArgs& args) {
  return Arena::measure([&](Arena arena) { Chain(args, arena).run(); });
}

void run_decoder(const DecoderArgs& args, std::span<std::byte> workspace) {
  const auto run = [&] { Arena::run(workspace, [&](Arena arena) { Chain(args, arena).run(); }); };
  // The caller's attention and its collectives need the threads for themselves.
  args.attend || args.all_reduce ? run() : backend_of(args.device).run_step(run);
}

}  // namespace nybble
