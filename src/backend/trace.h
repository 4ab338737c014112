// With NYBBLE_TRACE set, each kind of call says once on stderr how it runs.
#pragma once

#include "formats/packed.h"
#include "nybble/linear.h"
#include "support/warn.h"

namespace nybble {

inline bool is_traced() {
  static const bool kWanted = std::getenv("NYBBLE_TRACE") != nullptr;
  return kWanted;
}

inline void trace(const LinearArgs& args, std::string_view rows, Kernel kernel) {
  say_once(formatted("{} {} x {}, {} tokens of {}, activations {}: {}",
                     args.weight.shape.format == kPlain ? "plain" : name(args.weight.shape.format), rows,
                     args.weight.shape.cols, args.x.rows, name(args.x.dtype), name(args.activations.mode),
                     name(kernel)));
}

}  // namespace nybble
