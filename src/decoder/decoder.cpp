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
  run_decoder_with(args, [&](size_t) { return workspace; });
}

void run_decoder_with(const DecoderArgs& args, const std::function<std::span<std::byte>(size_t)>& allocate) {
  const size_t bytes = workspace_bytes(args);
  const Arena arena = Arena::in(allocate(bytes), bytes);
  const auto run = [&] { Chain(args, arena).run(); };
  // The caller's attention and its collectives need the threads for themselves.
  args.attend || args.all_reduce ? run() : backend_of(args.device).run_step(run);
}

}  // namespace nybble
